"""How far into a chain of keys a model can resume."""

from collections.abc import Mapping

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import is_whole
from kvd.geometry.shard import Want, Wants
from kvd.store.index.index import Index
from kvd.system import turns


def whole_blocks(
    index: Index, space: Space, rows: np.ndarray, wants: tuple[Want, ...]
) -> np.ndarray:
    """For each row, whether its pieces cover all that is wanted."""
    whole = np.zeros(len(rows), np.bool_)
    if 0 < np.count_nonzero(rows) < len(rows):  # each gap would begin two runs
        there = np.flatnonzero(rows)
        whole[there] = whole_blocks(index, space, rows[there], wants)
        return whole
    for run in index.survey(rows):
        whole[run.start : run.stop] = is_whole(space, run.shape, wants)
    return whole


def resumable(whole: Mapping[Space, np.ndarray], keys: int) -> int:
    """The largest count at which every group has all the blocks that it needs."""
    return turns.at_once(resuming(whole, keys))


def resuming(whole: Mapping[Space, np.ndarray], keys: int) -> turns.Steps[int]:
    """`resumable`, in steps."""
    windows = {}
    for space, present in whole.items():
        if space.group.state or space.group.window:
            windows[space] = present
        elif keys and not present[gap := int(present[:keys].argmin())]:
            keys = gap
    if not windows or not keys:
        return keys
    good = np.ones(keys + 1, np.bool_)  # for each count
    for space, present in windows.items():
        # Whether all of the `width` blocks before each count are there. The width doubles.
        there, width, needed = np.append(True, present[:keys]), 1, len(space.needed(keys))
        while more := min(width, needed - width):
            there[more:] &= there[:-more].copy()
            width += more
        good &= there
        yield
    return keys - int(good[::-1].argmax())


class Chain:
    """What the pool has of a request's keys, in each of its groups.

    If it `is_long`, the pool may change between steps, and each block is as its own step found it.
    """

    def __init__(self, index: Index, wants: Wants, keys: np.ndarray) -> None:
        self._index, self.wants, self.keys = index, wants, keys
        self.is_long = turns.is_long([len(keys)] * len(wants))
        self.rows: dict[Space, np.ndarray] = {}
        self.whole: dict[Space, np.ndarray] = {}

    def search(self) -> turns.Steps[int]:
        """Fill in `rows` and `whole`. Returns the count of keys at which the model can resume."""
        index, keys = self._index, self.keys
        for space, wanted in self.wants.items():
            rows = self.rows[space] = np.empty(len(keys), np.int64)
            whole = self.whole[space] = np.empty(len(keys), np.bool_)
            for span in turns.spans(0, len(keys)):
                rows[span] = index.find(space, keys[span])
                whole[span] = whole_blocks(index, space, rows[span], wanted)
                yield
        return (yield from resuming(self.whole, len(keys)))

    def rows_now(self, space: Space, span: slice) -> np.ndarray:
        """The rows that these keys have in this step."""
        return self._index.find(space, self.keys[span]) if self.is_long else self.rows[space][span]


def kept(space: Space, count: int) -> slice:
    """The blocks to keep in order to resume at `count`.

    A short last block moves a window back, so a window takes one block more than it needs.
    """
    needed = space.needed(count)
    return slice(max(needed.start - bool(space.group.window), 0), needed.stop)
