"""Maps the memfds through which a worker shares its tensors.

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
