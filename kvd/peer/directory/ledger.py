"""What this node has told the directory about each row of a tier, and what it has yet to tell.

The tier's changes mark rows as changed. What a marked row holds is read only when its turn comes,
so the many commits of one block make one hint.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import Shape, is_whole
from kvd.geometry.shard import Want
from kvd.peer.directory.hints import Changes, changes_of, joined
from kvd.peer.directory.script import WHOLE, names_of
from kvd.peer.directory.server import partitions_of
from kvd.peer.directory.tier import Tier
from kvd.store import EventsLost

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
    """The hint that is published for each row. `wake` is called when there are events to follow.

    Every method is brief, and belongs on the store's loop.
    """

    def __init__(self, tier: Tier, wake: Callable[[], None]) -> None:
        self._tier = tier
        self._listener = tier.listen(wake)
        rows = tier.max_rows
        self._names = np.zeros(rows, np.uint64)  # 0: nothing is published
        self._parts = np.zeros(rows, np.uint16)
        self._changed = _Marks(rows)  # these may differ from their hints
        self._owed = _Marks(rows)  # these are to be published even if they do not
        self._owed.rows[: self.used] = True
        self._renewed = 0.0

    @property
    def used(self) -> int:
        return self._tier.used_rows

    @property
    def backlog(self) -> int:
        """About how many blocks wait to be published."""
        used = self.used
        marked = sum(int(np.count_nonzero(m.rows[:used])) for m in (self._changed, self._owed))
        return marked + self._listener.unread

    def follow(self) -> bool:
        """Mark the rows of some of the tier's changes. Returns whether more are unread."""
        try:
            for batch in self._listener.read():
                self._changed.rows[batch.rows] = True
        except EventsLost:
            self._changed.rows[: self.used] = True
        return self._listener.unread > 0

    def close(self) -> None:
        self._listener.close()

    def tick(self, share: float) -> None:
        """Renew that share of the hints, in turn."""
        used = self.used
        start, stop = self._renewed, self._renewed + min(share, 1) * used
        self._owed.rows[int(start) : min(int(stop), used)] = True
        self._owed.rows[: max(int(stop) - used, 0)] = True
        self._renewed = stop % max(used, 1)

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
        old, old_parts = self._names[rows], self._parts[rows]
        self._update(rows)
        names, parts = self._names[rows], self._parts[rows]
        gone = (old != 0) & (old != names)
        new = (names != 0) & (owed | (old != names) | (old_parts != parts))
        withdrawn = changes_of(old[gone], WHOLE, rows[gone], False)
        return joined([withdrawn, changes_of(names[new], parts[new], rows[new], True)])

    def _update(self, rows: np.ndarray) -> None:
        """Note the name and the part of the block that each row has now."""
        self._names[rows] = self._parts[rows] = 0
        for batch in self._tier.blocks_in(rows):
            self._names[batch.rows] = names_of(batch.space, batch.keys)
            self._parts[batch.rows] = _part(batch.space, batch.shape)


@lru_cache(4096)
def _part(space: Space, shape: Shape) -> int:
    if is_whole(space, shape, (Want(space.whole),)):
        return WHOLE
    regions = sorted({tuple(piece.region) for piece in shape})
    text = " ".join(hex(axis) for region in regions for axis in region)
    return 1 + int(hashlib.blake2s(text.encode(), digest_size=8).hexdigest(), 16) % 0xFFFF
