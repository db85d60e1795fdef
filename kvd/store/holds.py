"""Pins on blocks, which keep their slots from being used again."""

import time

import numpy as np

from kvd.geometry.model import Space
from kvd.store import eviction
from kvd.store.index import blocks
from kvd.store.index.index import Index
from kvd.system import turns

_MOST_PLACING = 250  # a block counts them in a byte, and a write needs one too


class Hold:
    """Pinned blocks: none of their slots is reused until `release`. A row of 0 is no block."""

    def __init__(self, index: Index, space: Space, rows: np.ndarray) -> None:
        self._index = index
        self.space = space
        self.rows = rows
        self.has_grown = False  # whether its holder has committed something to these blocks
        self._released = self._may_slide = False
        index.catalog.keep(space, 1)

    def pin(self, start: int, rows: np.ndarray) -> None:
        """Pin more blocks, in the places from `start` on. Those must have had no block."""
        blocks.pin(self._index.tables, rows)
        self.rows[start : start + len(rows)] = rows

    def let_slide(self) -> bool:
        """Promise to take no address from now on. False if too many holds have done so."""
        placing = self._index.tables.blocks["placing"]
        rows, counts = np.unique(self.rows[self.rows != 0], return_counts=True)
        self._may_slide = bool((placing[rows] + counts <= _MOST_PLACING).all())
        if self._may_slide:
            placing[rows] += counts.astype(placing.dtype)
        return self._may_slide

    def shorten(self, count: int) -> None:
        """Let go of all but the first `count` blocks."""
        tables, policy, rows = self._index.tables, self._index.policy, self.rows[count:]
        if self._may_slide:
            np.subtract.at(tables.blocks["placing"], rows[rows != 0], np.uint8(1))
        filled = blocks.unpin(tables, policy, rows)
        eviction.release(tables, policy, rows, filled, self.has_grown, time.monotonic_ns())
        self.rows = self.rows[:count]

    def release(self) -> None:
        if not self._released:
            self._released = True
            self.shorten(0)
            self._index.catalog.keep(self.space, -1)

    def releasing(self) -> turns.Steps[None]:
        """`release`, in steps."""
        for span in reversed(turns.spans(0, len(self.rows))[1:]):
            self.shorten(span.start)
            yield
        self.release()
        yield

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
