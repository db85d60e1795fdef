"""The pool's memory: a header, the catalog, the index and the slots, in one mapping.

    header | catalog, two copies | block names | extents | slots

Each part starts on a huge page. The tables have room for a pool full of the smallest slots, and
get memory only as they grow.
"""

import mmap
import os
from collections.abc import Callable

import numpy as np

from kvd.geometry.limits import MAX_KEYS
from kvd.mapping import MADV_POPULATE_WRITE, advise
from kvd.store.tables import EXTENT, GRANULE, MARKS, NAME

# Raise this with any change to what lies in the file, and add a migration.
POOL_FORMAT = 1
MAGIC = b"kvd pool"
HEADER = np.dtype(
    [
        ("magic", "S8"),
        ("format", "<u8"),
        ("capacity", "<u8"),
        ("boot_id", "S40"),
        ("catalog", "<u8"),  # which copy is current
        ("marks", MARKS),
    ]
)
HUGE_PAGE = 2 << 20
CATALOG_BYTES = 2 * HUGE_PAGE - 2048

_FAULT_STEP = 256 << 20
_MAP_NORESERVE = 0x4000


def _round_up(size: int) -> int:
    return -(-size // HUGE_PAGE) * HUGE_PAGE


def _parts(capacity: int) -> tuple[int, int, int, int]:
    """The rows of each table, and the offsets of the names, the extents and the slots."""
    rows = capacity // GRANULE + 2 * MAX_KEYS
    names = _round_up(4096 + 2 * CATALOG_BYTES)
    extents = names + _round_up(rows * NAME.itemsize)
    return rows, names, extents, extents + _round_up(rows * EXTENT.itemsize)


def file_size(capacity: int) -> int:
    return _parts(capacity)[3] + _round_up(capacity)


class Pool:
    """`capacity` bytes of slots: in the file `fd`, of `file_size(capacity)` bytes, or anonymous.

    A file of zeros is an empty pool. The caller checks that any other file is a pool that fits.
    """

    def __init__(self, capacity: int, fd: int | None = None) -> None:
        self.capacity = capacity
        self._fd = fd
        rows, self._names_at, self._extents_at, self._slots_at = _parts(capacity)
        sharing = mmap.MAP_PRIVATE if fd is None else mmap.MAP_SHARED
        self._map = mmap.mmap(
            -1 if fd is None else fd, file_size(capacity), sharing | _MAP_NORESERVE
        )
        memory = np.frombuffer(self._map, np.uint8)
        self._base = memory.ctypes.data
        self.address = self._base + self._slots_at
        advise(self.address, capacity, mmap.MADV_HUGEPAGE)
        for advice in (mmap.MADV_DONTDUMP, mmap.MADV_DONTFORK):
            advise(self._base, len(memory), advice)
        self._back(0, self._names_at)
        self.header = np.frombuffer(self._map, HEADER, 1)
        self.catalogs = memory[4096 : 4096 + 2 * CATALOG_BYTES].reshape(2, -1)
        self.names = np.frombuffer(self._map, NAME, rows, self._names_at)
        self.extents = np.frombuffer(self._map, EXTENT, rows, self._extents_at)
        self.marks = np.frombuffer(self._map, MARKS, 1, HEADER.itemsize - MARKS.itemsize)
        self.header["format"], self.header["capacity"] = POOL_FORMAT, capacity
        self.header["magic"] = MAGIC

    def fault_in(self, progress: Callable[[int], None] = lambda done: None) -> None:
        """Give every slot its memory now: a first touch is ten times slower than a copy.

        Raises OSError if there is too little, where a later touch would raise SIGBUS.
        """
        for start in range(0, self.capacity, _FAULT_STEP):
            offset, size = self._slots_at + start, min(_FAULT_STEP, self.capacity - start)
            self._back(offset, size)
            if not advise(self._base + offset, size, MADV_POPULATE_WRITE):
                np.frombuffer(self._map, np.uint8, size, offset)[:: mmap.PAGESIZE] |= 0
            progress(start + size)

    def grow(self, table: np.ndarray, have: int, want: int) -> int:
        """Put memory behind rows `have` to `want` of a table. Returns the rows that have it."""
        start = self._names_at if table is self.names else self._extents_at
        size = _round_up(min(want, len(table)) * table.itemsize)
        try:
            self._back(start + have * table.itemsize, size - have * table.itemsize)
        except OSError:
            return have
        return min(size // table.itemsize, len(table))

    def _back(self, offset: int, size: int) -> None:
        if self._fd is not None and size > 0:
            os.posix_fallocate(self._fd, offset, size)
