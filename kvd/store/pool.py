"""The pool's memory: a header, the catalog, the index and the slots, in one mapping.

    header | catalog, two copies | block names | extents | slots

That is a new pool's order: see `pool_layout.py`. The tables get memory only as they grow.
"""

import ctypes
import errno
import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kvd.store.index.tables import EXTENT, GRANULE, NAME
from kvd.store.pool_header import HEADER
from kvd.store.pool_layout import CATALOGS_END, Parts, usual_parts, whole_pages
from kvd.system.mapping import HUGE_PAGE, MADV_COLLAPSE, MADV_POPULATE_WRITE, MAP_FIXED, advise

CATALOG_BYTES = (CATALOGS_END - 4096) // 2
LEAST_INDEX_BYTES = 6 * HUGE_PAGE  # the header, the catalog, and a page of each table

_FAULT_STEP = 256 << 20
_MAP_STEP = 16 << 20  # each step keeps other threads from mapping memory
_MAP_NORESERVE = 0x4000
_MADV_POPULATE_READ = 22


def _map(size: int, fd: int | None) -> np.ndarray:
    """Map a file, or anonymous memory, at a huge page: the kernel does not align every kind."""
    alignment = HUGE_PAGE
    if fd is not None:
        size, alignment = max(size, os.fstat(fd).st_size), max(HUGE_PAGE, os.fstatvfs(fd).f_bsize)
    mapped = np.frombuffer(mmap.mmap(-1, size + alignment, mmap.MAP_PRIVATE | _MAP_NORESERVE), "u1")
    memory = mapped[-mapped.ctypes.data % alignment :][:size]
    if fd is not None:
        address, length = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(size)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_SHARED | MAP_FIXED | _MAP_NORESERVE
        call = ctypes.CDLL(None, use_errno=True).mmap
        if call(address, length, access, flags, fd, ctypes.c_long(0)) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


class IndexMemory(NamedTuple):
    """The parts of a pool in which the index lies."""

    header: np.ndarray  # HEADER [1]
    catalogs: np.ndarray  # uint8 [copy, byte]
    marks: np.ndarray  # MARKS [1]
    names: np.ndarray  # NAME [block]
    extents: np.ndarray  # EXTENT [extent]
    move: np.ndarray  # MOVE [1]
    slots: np.ndarray  # uint64 [granule, word]


class Pool:
    """`capacity` bytes of slots: in the file `fd`, which reaches to `parts.end`, or anonymous.

    The caller writes and checks the header up to `boot_id`. Zeros after that are an empty pool.
    With `nodes`, the slots are cut into equal zones, one for each of these NUMA nodes.
    """

    def __init__(
        self,
        capacity: int,
        fd: int | None = None,
        parts: Parts | None = None,
        nodes: Sequence[int] = (),
    ) -> None:
        self.capacity = capacity
        self.zone_size = whole_pages(-(-capacity // max(len(nodes), 1)))
        self.zones = -(-capacity // self.zone_size)
        self.nodes = tuple(nodes[: self.zones])
        self._fd = fd
        parts = parts or usual_parts(capacity)
        _, rows, self._names_at, self._extents_at, self._slots_at = parts
        self._memory = memory = _map(parts.end, fd)
        self._base = memory.ctypes.data
        self.mapping = self._base, len(memory)
        self.address = self._base + self._slots_at
        advise(self.address, whole_pages(capacity), mmap.MADV_HUGEPAGE)
        for advice in (mmap.MADV_DONTDUMP, mmap.MADV_DONTFORK):
            advise(self._base, len(memory), advice)
        self._back(0, CATALOGS_END)
        header = np.frombuffer(memory, HEADER, 1)
        slots = memory[self._slots_at :][: capacity // GRANULE * GRANULE]
        self._index_memory = IndexMemory(
            header,
            memory[4096 : 4096 + 2 * CATALOG_BYTES].reshape(2, -1),
            header["marks"],
            np.frombuffer(memory, NAME, rows, self._names_at),
            np.frombuffer(memory, EXTENT, rows, self._extents_at),
            header["move"],
            slots.view(np.uint64).reshape(-1, GRANULE // 8),
        )

    def fault_in(self, zone: int, progress: Callable[[int], None], fresh: bool) -> None:
        """Give a zone's slots their memory now: a first touch is ten times slower than a copy.

        Raises OSError if there is too little, where a later touch would raise SIGBUS.
        """
        end = min((zone + 1) * self.zone_size, self.capacity)
        for start in range(zone * self.zone_size, end, _FAULT_STEP):
            offset, size = self._slots_at + start, min(_FAULT_STEP, end - start)
            if fresh and self._fd is not None:
                self._ask_for_huge_pages(offset, size)
            self._back(offset, size)
            # Reading maps pages that are there already four times as fast.
            advice = MADV_POPULATE_WRITE if fresh else _MADV_POPULATE_READ
            if not advise(self._base + offset, size, advice):
                if (code := ctypes.get_errno()) != errno.EINVAL:  # which a kernel before 5.14 gives
                    raise OSError(code, os.strerror(code))
                self._memory[offset : offset + size : mmap.PAGESIZE] |= 0
            progress(start + size)

    def mark_placed(self) -> None:
        """Tell later starts that every slot has its memory, so that they need not wait for it."""
        self._index_memory.header["placed"] = self.capacity

    def map_in(self) -> None:
        """Map slots that have their memory already. Copies may run meanwhile."""
        for start in range(0, self.capacity, _MAP_STEP):
            advise(self.address + start, min(_MAP_STEP, self.capacity - start), _MADV_POPULATE_READ)

    def _grow(self, table: np.ndarray, have: int, want: int) -> int:
        """Put memory behind rows `have` to `want` of a table. Returns the rows that have it."""
        start = self._names_at if table is self._index_memory.names else self._extents_at
        size = whole_pages(min(want, len(table)) * table.itemsize)
        backed = whole_pages(have * table.itemsize)
        with suppress(OSError):
            while backed < size:
                self._back(start + backed, HUGE_PAGE)
                backed += HUGE_PAGE
        return min(backed // table.itemsize, len(table))

    def _ask_for_huge_pages(self, offset: int, size: int) -> None:
        """Collapse small pages into huge ones: most hosts give shared memory none at a fault."""
        for huge in range(offset // HUGE_PAGE, (offset + size) // HUGE_PAGE):
            # The small page decides the NUMA node, and interleaving goes by its number in the
            # file. This one's number counts up with `huge`, modulo any likely count of nodes.
            pages = HUGE_PAGE // mmap.PAGESIZE
            small = huge * pages + (huge - huge * pages) % min(240, pages)
            self._back(small * mmap.PAGESIZE, mmap.PAGESIZE)
        advise(self._base + offset, size, MADV_COLLAPSE)

    def _back(self, offset: int, size: int) -> None:
        if self._fd is not None and size > 0:
            os.posix_fallocate(self._fd, offset, size)
