"""Gives growing tables their memory ahead of need, on another thread.

The first touch of a huge page can take milliseconds, and tables that grow together reach theirs in
the same step of the event loop.
"""

import mmap
from collections.abc import Sequence

import numpy as np

from kvd.system.mapping import HUGE_PAGE, MADV_POPULATE_WRITE, advise
from kvd.system.threads import named_pool

_AHEAD = 1 << 14  # rows
_thread = named_pool("prefault", 1)


class Prefault:
    """Follows tables that fill from their start, and are full at `rows`. It changes no byte."""

    def __init__(self, rows: int, tables: Sequence[np.ndarray]) -> None:
        self._rows, self._done = rows, 0
        self._tables = [table for table in tables if table.nbytes > HUGE_PAGE]

    def reach(self, used: int) -> None:
        """Say how many rows are in use."""
        if self._tables and self._done < min(used + _AHEAD, self._rows):
            start, self._done = max(self._done, used), min(used + 2 * _AHEAD, self._rows)
            _thread.submit(self._populate, start, self._done)

    def _populate(self, start: int, stop: int) -> None:
        for table in self._tables:
            first, end = (table.nbytes * row // self._rows for row in (start, stop))
            populate(table.ctypes.data + first, end - first)


def populate(address: int, size: int) -> None:
    """Make this memory ready for writes, without the GIL. Before Linux 5.14, it does nothing."""
    before = address % mmap.PAGESIZE
    advise(address - before, size + before, MADV_POPULATE_WRITE)
