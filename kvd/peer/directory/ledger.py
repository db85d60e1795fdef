"""What this node has told the directory about each row of the store, and what it has yet to tell.

The store reports no evictions. An evicted block's row is soon used again, and the name that was
published for that row is then withdrawn; `tick` finds the rows that stay empty.
"""

import hashlib
from functools import lru_cache

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import Shape, is_whole
from kvd.geometry.shard import Want
from kvd.peer.directory.hints import Changes, changes_of, joined
from kvd.peer.directory.script import WHOLE, names_of
from kvd.peer.directory.server import partitions_of
from kvd.store import Store

WINDOW = 1 << 17  # rows that can be looked through in about a millisecond


class _Marks:
    """A set of rows. It takes a byte a row, so a backlog cannot outgrow it."""

    def __init__(self, rows: int) -> None:
        self.rows = np.zeros(rows, np.bool_)
        self._next = 0

    def take(self, most: int, used: int) -> np.ndarray:
        """Remove some, going round from where the last call stopped so that no row starves."""
        taken = np.zeros(0, np.int64)
        for start, stop in ((self._next, used), (0, self._next)):
            while start < stop and len(taken) < most:
                start += int(self.rows[start:stop].argmax())
                if not self.rows[start]:
                    break
                end = min(start + 16 * most, stop)
                taken = np.append(taken, start + np.flatnonzero(self.rows[start:end]))[:most]
                start = end
        if len(taken):
            self.rows[taken] = False
            self._next = int(taken[-1]) + 1
        return taken


class Ledger:
    """Every method is brief, and belongs on the store's loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        rows = len(store._index.tables.names)
        self._names = np.zeros(rows, np.uint64)  # 0: nothing is published
        self._parts = np.zeros(rows, np.uint16)
        self._changed = _Marks(rows)  # these may differ from their hints
        self._owed = _Marks(rows)  # these are to be published even if they do not
        self._owed.rows[: self.used] = True
        self._renewed = 0.0
        self._inspected = 0

    @property
    def used(self) -> int:
        return int(self._store._index.tables.marks[0]["blocks"])

    @property
    def backlog(self) -> int:
        used = self.used
        return sum(int(np.count_nonzero(m.rows[:used])) for m in (self._changed, self._owed))

    def changed(self, space: Space, keys: np.ndarray) -> None:
        self._changed.rows[self._store.find(space, keys)] = True

    def tick(self, share: float) -> None:
        """Renew that share of the hints, in turn, and look through a window for emptied rows."""
        used = self.used
        start, stop = self._renewed, self._renewed + min(share, 1) * used
        self._owed.rows[int(start) : min(int(stop), used)] = True
        self._owed.rows[: max(int(stop) - used, 0)] = True
        self._renewed = stop % used
        rows = slice(self._inspected, min(self._inspected + WINDOW, used))
        self._changed.rows[rows] |= (self._names[rows] != 0) & (self._spaces(rows) == 0)
        self._inspected = rows.stop % used

    def lost(self, start: int, partitions: np.ndarray) -> None:
        """Owe the hints in the partitions marked true again, for the window from row `start`."""
        rows = slice(start, min(start + WINDOW, self.used))
        self._owed.rows[rows] |= partitions[partitions_of(self._names[rows], len(partitions))]

    def take(self, most: int) -> Changes | None:
        """The changes for up to `most` rows, new blocks first. They count as published from now."""
        rows = self._changed.take(most, self.used)
        owed = not len(rows)
        if owed and not len(rows := self._owed.take(most, self.used)):
            return None
        names, parts = self._describe(rows)
        old = self._names[rows]
        gone = (old != 0) & (old != names)
        new = (names != 0) & (owed | (old != names) | (self._parts[rows] != parts))
        self._names[rows], self._parts[rows] = names, parts
        withdrawn = changes_of(old[gone], WHOLE, rows[gone], False)
        return joined([withdrawn, changes_of(names[new], parts[new], rows[new], True)])

    def _spaces(self, rows: np.ndarray | slice) -> np.ndarray:
        """The number of each row's space; 0 if it has no slot."""
        tables = self._store._index.tables
        return np.where(tables.blocks["first"][rows], tables.names["space"][rows], 0)

    def _describe(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The name and part of each row's block. The name is 0 if nothing of it is committed."""
        store, numbers = self._store, self._spaces(rows)
        names, parts = np.zeros(len(rows), np.uint64), np.zeros(len(rows), np.uint16)
        for number in set(numbers.tolist()) - {0}:
            space, places = store._index.catalog.spaces[number], np.flatnonzero(numbers == number)
            stored = store._index.tables.names[rows[places]]
            names[places] = names_of(space, np.column_stack([stored["key"], stored["key_size"]]))
            for run in store.survey(rows[places]):
                if run.shape:
                    parts[places[run.start : run.stop]] = _part(space, run.shape)
                else:
                    names[places[run.start : run.stop]] = 0
        return names, parts


@lru_cache(4096)
def _part(space: Space, shape: Shape) -> int:
    if is_whole(space, shape, (Want(space.whole),)):
        return WHOLE
    regions = sorted({tuple(piece.region) for piece in shape})
    text = " ".join(hex(axis) for region in regions for axis in region)
    return 1 + int(hashlib.blake2s(text.encode(), digest_size=8).hexdigest(), 16) % 0xFFFF
