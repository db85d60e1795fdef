"""Where the daemon's sockets are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

from kvd.errors import InvalidRequest

SYSTEM_SOCKET = "/run/kvd/kvd.sock"
FD_SOCKET_SUFFIX = ".side"  # the fd socket is at the gRPC socket's path plus this
# Of all that a daemon makes for a socket:
SOCKET_SUFFIXES = ("", FD_SOCKET_SUFFIX, ".new", ".lock", ".models", ".models.new")
_MAX_PATH = 107


def own_socket() -> str:
    """Where this user's daemon listens if it is not told."""
    if os.geteuid() == 0:
        return SYSTEM_SOCKET
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    folder = f"{runtime}/kvd" if os.access(runtime, os.W_OK) else f"/tmp/kvd-{os.geteuid()}"
    return f"{folder}/kvd.sock"


def default_socket() -> str:
    """Where a client looks: KVD_SOCKET, then this user's daemon, then the system's."""
    if chosen := os.environ.get("KVD_SOCKET"):
        return chosen
    own = own_socket()
    # Anyone can make a folder in /tmp, and the daemon there would be handed the worker's memory.
    if os.path.exists(own) and os.stat(own).st_uid == os.geteuid():
        return own
    foreign = os.path.exists(own)
    return SYSTEM_SOCKET if foreign or os.path.isdir(os.path.dirname(SYSTEM_SOCKET)) else own


def checked_socket(path: "str | os.PathLike[str]") -> str:
    absolute = os.path.abspath(path)
    if len(os.fsencode(absolute)) > _MAX_PATH:
        raise InvalidRequest(
            f"the socket path {absolute} is over Linux's {_MAX_PATH} bytes; choose a shorter one"
        )
    return absolute


def grpc_target(path: str) -> str:
    return "unix:" + quote(os.fsencode(path))


@contextmanager
def short_name(path: str) -> Iterator[str]:
    """A name to bind or connect to, for a path that a suffix may have made too long."""
    if len(os.fsencode(path)) <= _MAX_PATH:
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
