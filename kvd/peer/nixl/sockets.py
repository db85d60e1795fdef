"""Finds UCX's sockets, which it does not hand out, among those of the process."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress


def for_each_socket(visit: Callable[[socket.socket], None]) -> None:
    """Visit each open socket. An OSError passes over it: it is closed, or of another kind."""
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            borrowed = socket.socket(fileno=int(name))
            try:
                visit(borrowed)
            finally:
                borrowed.detach()
