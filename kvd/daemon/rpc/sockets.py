"""Claims the socket's path, and shows it only when the daemon is ready."""

import errno
import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from kvd.errors import InvalidRequest, Unavailable
from kvd.protocol.address import FD_SOCKET_SUFFIX, checked_socket, grpc_target, short_name

_MODE = 0o660  # whoever may open the socket shares the cache


class SocketPath:
    """The daemon's claim on the paths of its gRPC socket and its fd socket.

    gRPC would silently take over a live path, so a lock beside it decides who owns it.
    """

    def __init__(self, path: str) -> None:
        self.path = checked_socket(path)
        self._names = [self.path, self.path + FD_SOCKET_SUFFIX, self.path + ".new"]
        folder = os.path.dirname(self.path)
        with self._explained():
            os.makedirs(folder, 0o750, exist_ok=True)
            if folder == f"/tmp/kvd-{os.geteuid()}" and os.lstat(folder).st_uid != os.geteuid():
                raise PermissionError(f"{folder} belongs to another user")
            self._lock = os.open(self.path + ".lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, _MODE)
            if not self._take_lock() or self._answers():
                raise Unavailable(
                    f"another daemon is already serving {self.path}; "
                    "stop it, or choose another --socket"
                )
            for name in filter(os.path.lexists, self._names):
                if not stat.S_ISSOCK(os.lstat(name).st_mode):
                    raise FileExistsError(f"{name} is not a socket")
            self.withdraw()

    def fd_listener(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with self._explained(), short_name(self._names[1]) as name:
            listener.bind(name)
            os.chmod(name, _MODE)
        listener.listen(1024)
        return listener

    async def publish(self, server: grpc.aio.Server) -> None:
        with self._explained(), short_name(self._names[2]) as name:
            server.add_insecure_port(grpc_target(name))
            await server.start()
            os.chmod(name, _MODE)
            os.rename(name, self.path)

    def withdraw(self) -> None:
        for name in self._names:
            with suppress(FileNotFoundError):
                os.unlink(name)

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
                f"cannot listen on {self.path} ({error}); choose another --socket"
            ) from None
