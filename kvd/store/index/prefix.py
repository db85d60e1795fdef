"""How far into a chain of keys a model can resume."""

from collections.abc import Mapping

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import is_whole
from kvd.geometry.shard import Want, Wants
from kvd.store.index.index import Index


def whole_blocks(
    index: Index, space: Space, rows: np.ndarray, wants: tuple[Want, ...]
) -> np.ndarray:
    """For each row, whether its pieces cover all that is wanted."""
    whole = np.zeros(len(rows), np.bool_)
    for run in index.survey(rows):
        whole[run.start : run.stop] = is_whole(space, run.shape, wants)
    return whole


def resumable(whole: Mapping[Space, np.ndarray], keys: int) -> int:
    """The largest count at which every group has all the blocks that it needs."""
    windows = {}
    for space, present in whole.items():
        if space.group.state or space.group.window:
            windows[space] = present
        elif not present[:keys].all():
            keys = int(present.argmin())
    if not windows or not keys:
        return keys
    counts = np.arange(keys + 1)
    good = np.ones(keys + 1, np.bool_)
    for space, present in windows.items():
        gaps = np.concatenate([[0], np.cumsum(~present[:keys])])
        good &= gaps == gaps[np.maximum(counts - len(space.needed(keys)), 0)]
    return int(np.flatnonzero(good)[-1])


def lookup(index: Index, wants: Wants, keys: np.ndarray) -> tuple[int, dict[Space, np.ndarray]]:
    """The count of keys at which the model can resume, and each group's rows for all keys."""
    rows = {space: index.find(space, keys) for space in wants}
    whole = {space: whole_blocks(index, space, rows[space], wants[space]) for space in wants}
    return resumable(whole, len(keys)), rows


def kept(space: Space, count: int) -> slice:
    """The blocks to keep in order to resume at `count`.

    A short last block moves a window back, so a window takes one block more than it needs.
    """
    needed = space.needed(count)
    return slice(max(needed.start - bool(space.group.window), 0), needed.stop)
