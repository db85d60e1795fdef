"""Maps shared memory, such as the memfds of a worker's tensors, and gives it back.

This goes through libc because Python's mmap keeps a descriptor open for each mapping.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]

_PUNCH_HOLE_KEEP_SIZE = 3
MADV_POPULATE_WRITE = 23  # new in Linux 5.14
MADV_COLLAPSE = 25  # new in Linux 6.1
MAP_FIXED = 0x10
HUGE_PAGE = 2 << 20


def map_shared(fd: int, size: int) -> int:
    """At the start of a huge page, or the file's huge pages would be mapped as small ones."""
    length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    # The room is the file too, so that a refusal comes here. A fixed mapping that is refused can
    # leave a gap, in which another thread's new memory would be unmapped with the room.
    room = _map(0, length + HUGE_PAGE, mmap.MAP_SHARED, fd)
    address = room + -room % HUGE_PAGE
    try:
        _map(address, size, mmap.MAP_SHARED | MAP_FIXED, fd)
    except OSError:
        _libc.munmap(room, length + HUGE_PAGE)
        raise
    _libc.munmap(room, address - room)
    _libc.munmap(address + length, room + HUGE_PAGE - address)
    advise(address, size, mmap.MADV_HUGEPAGE)
    return address


def _map(address: int, size: int, flags: int, fd: int) -> int:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if (address := _libc.mmap(address, size, access, flags, fd, 0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def written_parts(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The starts and ends of the parts of a file that have memory, up to `size`."""
    end = 0
    with suppress(OSError):  # no data past `end`
        while (start := os.lseek(fd, end, os.SEEK_DATA)) < size:
            end = min(os.lseek(fd, start, os.SEEK_HOLE), size)
            if end <= start:
                return
            yield start, end


def unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)


def advise(address: int, size: int, advice: int) -> bool:
    """Call madvise, without the GIL. Returns whether the kernel took the advice."""
    return not _libc.madvise(address, size, advice)


def punch_hole(fd: int, start: int, stop: int) -> bool:
    """Free this part of a file, which then reads as zeros. Returns whether the kernel did."""
    return not _libc.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, start, stop - start)
