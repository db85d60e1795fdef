"""Maps shared memory, such as the memfds of a worker's tensors, and gives it back.

This goes through libc because Python's mmap keeps a descriptor open for each mapping.
"""

import ctypes
import mmap
import os

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]

_PUNCH_HOLE_KEEP_SIZE = 3
MADV_POPULATE_WRITE = 23  # new in Linux 5.14


def map_shared(fd: int, size: int) -> int:
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    advise(address, size, mmap.MADV_HUGEPAGE)
    return address


def unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)


def advise(address: int, size: int, advice: int) -> bool:
    """Call madvise, without the GIL. Returns whether the kernel took the advice."""
    return not _libc.madvise(address, size, advice)


def punch_hole(fd: int, start: int, stop: int) -> bool:
    """Free this part of a file, which then reads as zeros. Returns whether the kernel did."""
    return not _libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, start, stop - start)
