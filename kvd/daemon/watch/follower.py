"""Turns a tier's events into changes: each block comes once, when it is whole, and leaves once."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kvd.daemon.tiers import Tier
from kvd.geometry.model import Space
from kvd.store import Batch, EventKind
from kvd.system import turns

STEP_ROWS = 2 * turns.STEP  # they are only read
_KEY_BYTES = 32  # a packed key has only the SHA-256 of a longer one
_KEY_TYPES = [np.dtype((np.void, size)) for size in range(_KEY_BYTES + 1)]  # which changes share


class Change(NamedTuple):
    """Up to `STEP_ROWS` blocks that have become whole in a tier, or have left it."""

    tier: str
    space: Space
    stored: bool
    keys: np.ndarray  # of a void dtype, so all of one size
    rows: np.ndarray


class Follower:
    """Knows which of a tier's blocks have been told. `wake` is called when it has some to `read`.

    It learns of the blocks that were there before it through `scan`, and does not tell those.
    """

    def __init__(self, name: str, tier: Tier, wake: Callable[[], None]) -> None:
        self._name, self.tier = name, tier
        self.listener = tier.listen(wake)
        self._told = np.zeros(tier.max_rows, np.uint64)  # the tag of the block's space, or 0
        self.unscanned = range(tier.used_rows)

    def read(self) -> list[Change]:
        """All that has changed since the last call. Raises EventsLost; then call `start_again`.

        It reads to the end, since only the present tells whether a block is whole.
        """
        changes: list[Change] = []
        touched = []
        while self.listener.unread:
            for batch in self.listener.read():
                stored = batch.kinds == EventKind.STORED
                touched.append(batch.rows[stored])
                # Of the blocks that have left a row, only the first can have been told.
                left = np.flatnonzero(~stored & (self._told[batch.rows] == _tag(batch.space)))
                if len(left):
                    left = left[np.sort(np.unique(batch.rows[left], return_index=True)[1])]
                    self._told[batch.rows[left]] = 0
                    changes += self._changes(batch, left, False)
        return changes + self._tell(self._untold(np.concatenate(touched))) if touched else changes

    def scan(self) -> None:
        """Visit some of the rows that are `unscanned`. Call `read` just before."""
        rows, self.unscanned = self.unscanned[:STEP_ROWS], self.unscanned[STEP_ROWS:]
        self._tell(np.arange(rows.start, rows.stop))

    def start_again(self) -> None:
        self._told = np.zeros(self.tier.max_rows, np.uint64)
        self.unscanned = range(self.tier.used_rows)

    def told(self, spaces: Iterable[Space], start: int) -> list[Change]:
        """The blocks of these spaces in `STEP_ROWS` rows from `start`. Call `read` just before."""
        tags = np.array([_tag(space) for space in spaces])
        rows = start + np.flatnonzero(np.isin(self._told[start : start + STEP_ROWS], tags))
        batches = self.tier.blocks_in(rows)
        return [one for b in batches for one in self._changes(b, np.arange(len(b.rows)), True)]

    def _untold(self, rows: np.ndarray) -> np.ndarray:
        """Each once, in order. A block has an event for every rank and layer that is put."""
        rows = rows[self._told[rows] == 0]
        # Of a row's places, one is left standing in the table. That is quicker than sorting.
        self._told[rows] = places = np.arange(len(rows), dtype=np.uint64)
        rows = rows[self._told[rows] == places]
        self._told[rows] = 0
        return rows

    def _tell(self, rows: np.ndarray) -> list[Change]:
        changes: list[Change] = []
        for batch in self.tier.blocks_in(rows):
            whole = np.flatnonzero(batch.whole())
            self._told[batch.rows[whole]] = _tag(batch.space)
            changes += self._changes(batch, whole, True)
        return changes

    def _changes(self, batch: Batch, places: np.ndarray, stored: bool) -> Iterator[Change]:
        """The changes of the blocks in these places of a batch."""
        sizes = np.minimum(batch.keys[:, 4][places], _KEY_BYTES).astype(np.int64)
        for size in np.flatnonzero(np.bincount(sizes)).tolist():
            alike = places[sizes == size]
            keys = batch.keys.view(np.uint8)[:, :size].view(_KEY_TYPES[size])[:, 0]
            for start in range(0, len(alike), STEP_ROWS):
                part = alike[start : start + STEP_ROWS]
                yield Change(self._name, batch.space, stored, keys[part], batch.rows[part])


def _tag(space: Space) -> np.uint64:
    return np.uint64(int.from_bytes(space.identity[:8], "little") | 1)
