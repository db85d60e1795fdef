"""Claims the socket's path, and shows it only when the daemon is ready."""

import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvd.daemon.config.settings import Settings
from kvd.daemon.rpc.http2.server import Server
from kvd.errors import InvalidRequest, Unavailable
from kvd.geometry.model import OPERATOR
from kvd.protocol.address import FD_SOCKET_SUFFIX, checked_socket, short_name

_MODE = 0o660  # whoever may open the socket shares its tenant's cache
_FOLDER_MODE = 0o750


class SocketPath:
    """The daemon's claim on the paths of its gRPC socket and its fd socket.

    A socket outlives a daemon that is killed, so a lock beside it decides who owns the path.
    The sockets get `group`, and so does their folder if it has to be made.
    """

    def __init__(self, path: str, tenant: str = OPERATOR, group: int | None = None) -> None:
        self.path = checked_socket(path)
        self._setting = f"socket in [tenants.{tenant}]" if tenant else "--socket"
        self._tenant, self._group = tenant, group
        self._names = [self.path, self.path + FD_SOCKET_SUFFIX, self.path + ".new"]
        folder = os.path.dirname(self.path)
        with self._explained():
            is_new = not os.path.exists(folder)
            os.makedirs(folder, _FOLDER_MODE, exist_ok=True)
            if is_new and group is not None:
                self._share_folder(folder)
            if folder == f"/tmp/kvd-{os.geteuid()}" and os.lstat(folder).st_uid != os.geteuid():
                raise PermissionError(f"{folder} belongs to another user")
            # A tenant that could open the lock could keep the daemon from starting again.
            flags, mode = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600 if tenant else _MODE
            self._lock = os.open(self.path + ".lock", flags, mode)
            if not self._take_lock() or self._answers():
                raise Unavailable(
                    f"another daemon is already serving {self.path}; "
                    f"stop it, or choose another {self._setting}"
                )
            for name in filter(os.path.lexists, self._names):
                if not stat.S_ISSOCK(os.lstat(name).st_mode):
                    raise FileExistsError(f"{name} is not a socket")
            self._give_group(self.path + ".lock")  # to fail before the pool is touched
            self.withdraw()

    def fd_listener(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with self._explained(), short_name(self._names[1]) as name:
            listener.bind(name)
            self._give_group(name)
            os.chmod(name, _MODE)
        listener.listen(1024)
        return listener

    def publish(self, server: Server) -> None:
        with self._explained(), short_name(self._names[2]) as name:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(name)
            self._give_group(name)
            os.chmod(name, _MODE)
            server.start(listener)  # no sooner, or the umask would decide who may connect
            os.rename(name, self.path)

    def withdraw(self) -> None:
        for name in self._names:
            with suppress(FileNotFoundError):
                os.unlink(name)

    def _share_folder(self, folder: str) -> None:
        try:
            self._give_group(folder)
        except InvalidRequest:
            os.rmdir(folder)  # or the next start would leave it closed to the group
            raise
        os.chmod(folder, _FOLDER_MODE)  # whatever the umask

    def _give_group(self, name: str) -> None:
        try:
            if self._group is not None:
                os.chown(name, -1, self._group, follow_symlinks=False)
        except OSError as error:
            raise InvalidRequest(
                f"cannot give {self.path} the group {self._group} of [tenants.{self._tenant}] "
                f"({error.strerror}); make the daemon's user a member of that group"
            ) from None

    def _take_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _answers(self) -> bool:
        """Whether something listens: another program, or a daemon whose lock was removed."""
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(self.path) in (0, errno.EAGAIN, errno.EPROTOTYPE)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidRequest(
                f"cannot listen on {self.path} ({error}); choose another {self._setting}"
            ) from None


def claim_sockets(settings: Settings) -> dict[str, SocketPath]:
    """Each tenant's socket, after the operator's."""
    paths = {OPERATOR: SocketPath(settings.socket)}
    return paths | {n: SocketPath(t.socket, n, t.group) for n, t in settings.tenants.items()}
