"""System calls that move many runs of memory at once, without the GIL. They raise OSError."""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Callable

import numpy as np

TOKEN_BYTES = 16
MAX_RUNS = 1024  # Linux's IOV_MAX
COUNT = struct.Struct("<q")
_WAKE_BYTES = 256 << 10  # for which a receiver sleeps: waking for each packet cost a tenth more CPU

_libc = ctypes.CDLL(None, use_errno=True)
_long = ctypes.c_long
for _call in (_libc.sendmsg, _libc.recvmsg, _libc.process_vm_readv):
    _call.restype = ctypes.c_ssize_t


def prepare(connection: socket.socket, timeout: float) -> None:
    """Make a socket block, for at most `timeout` without progress."""
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    time = struct.pack("ll", int(timeout), int(timeout % 1 * 1e6))
    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, time)


def read_exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionError("the connection closed")
        data += more
    return data


def send(connection: socket.socket, runs: np.ndarray) -> None:
    """Send the memory of rows of (address, bytes)."""
    _move(_libc.sendmsg, connection, runs, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, runs: np.ndarray) -> None:
    """Fill the memory of rows of (address, bytes)."""
    if (size := int(runs[:, 1].sum())) > 4 * _WAKE_BYTES:
        # Linux would wait for the mark even if fewer bytes are to come, so the last go without it.
        first, runs = _cut(runs, size - _WAKE_BYTES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _WAKE_BYTES)
        _move(_libc.recvmsg, connection, first, socket.MSG_WAITALL)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    _move(_libc.recvmsg, connection, runs, socket.MSG_WAITALL)


def read_process(pid: int, theirs: np.ndarray, own: np.ndarray) -> None:
    """Copy runs of another process's memory to runs of this one's."""
    theirs, own = np.ascontiguousarray(theirs, np.int64), np.ascontiguousarray(own, np.int64)
    sides = (own.ctypes.data, len(own), theirs.ctypes.data, len(theirs), 0)
    if (moved := _libc.process_vm_readv(pid, *map(_long, sides))) != own[:, 1].sum():
        code = ctypes.get_errno() if moved < 0 else errno.EFAULT
        raise OSError(code, os.strerror(code))


def _move(call: Callable[..., int], connection: socket.socket, runs: np.ndarray, flag: int) -> None:
    runs = np.array(runs, np.int64, order="C")  # a row is a struct iovec
    left = int(runs[:, 1].sum())
    while left:
        message = (_long * 7)(0, 0, runs.ctypes.data, len(runs))  # struct msghdr
        if not (moved := call(connection.fileno(), message, flag)):
            raise ConnectionError("the connection closed")
        if moved < 0:
            if (code := ctypes.get_errno()) != errno.EINTR:
                raise OSError(code, os.strerror(code))
        elif left := left - moved:
            runs = _cut(runs, moved)[1]


def _cut(runs: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The runs of the first `size` bytes, and those of the rest, of which there must be some."""
    ends = np.cumsum(runs[:, 1])
    middle = int(ends.searchsorted(size, "right"))
    before, after, rest = runs[: middle + 1].copy(), runs[middle:].copy(), ends[middle] - size
    before[-1, 1] -= rest
    after[0] = before[-1].sum(), rest
    return before, after
