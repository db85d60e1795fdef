"""Empties the end of a pool: drops the blocks that rank last, and moves the others forward."""

from collections.abc import Callable, Mapping

import numpy as np

from kvd.geometry.model import OPERATOR
from kvd.store.index import moves, recency
from kvd.store.index.index import Index
from kvd.store.index.tables import GRANULE, MAX_IDS, Tables, granules
from kvd.store.pool import IndexMemory, Pool
from kvd.system.native import compiled, fence

_STEP = (256 << 20) // GRANULE  # between two reports of progress


def shrink(
    pool: Pool, capacity: int, shares: Mapping[str, int], progress: Callable[[int, int], None]
) -> int:
    """Leave no piece past `capacity`. Returns how many blocks were dropped.

    Each tenant keeps the bytes of its share. `progress` is told the bytes moved, and to be moved.
    The file holds a sound pool of the old size throughout. Raises ValueError if it is damaged.
    """
    index, room = Index(pool), capacity // GRANULE
    losers = _losers(index, pool._index_memory, room, shares)
    _drop(index.tables, losers)
    _pack(index, pool._index_memory, room, progress)
    return len(losers)


def _losers(index: Index, memory: IndexMemory, room: int, shares: Mapping[str, int]) -> np.ndarray:
    """The rows of the blocks that must go, the worst first."""
    t = index.tables
    stored = np.flatnonzero(t.blocks["first"][: index.used_rows])
    rows = recency.best_first(memory.header, t.names, stored)
    sizes, numbers = t.blocks["size"][rows].astype(np.int64), t.names["space"][rows]
    too_large = sizes > room
    sizes[too_large] = 0  # they go in any case, and take no other block's room
    within_share = np.zeros(len(rows), np.bool_)
    for tenant, share in {OPERATOR: room * GRANULE - sum(shares.values()), **shares}.items():
        its = np.zeros(MAX_IDS, np.bool_)
        its[[n for n, space in index.catalog.spaces.items() if space.tenant == tenant]] = True
        own = np.flatnonzero(its[numbers])
        within_share[own] = np.cumsum(sizes[own]) <= share // GRANULE
    order = np.argsort(~within_share, kind="stable")
    return rows[order][(np.cumsum(sizes[order]) > room) | too_large[order]][::-1].copy()


@compiled
def _drop(t: Tables, rows: np.ndarray) -> None:
    """One store drops a block with all its pieces. The next start frees their rows."""
    for block in rows:
        t.names[block].space = 0
        fence()


def _pack(
    index: Index, memory: IndexMemory, room: int, progress: Callable[[int, int], None]
) -> None:
    t = index.tables
    frame_sizes = np.zeros(MAX_IDS, np.int64)
    for number, frame in index.catalog.frames.items():
        frame_sizes[number] = granules(frame.size)
    pieces = np.flatnonzero(t.extents["filled"][: t.marks[0]["extents"]])
    pieces = pieces[t.names["space"][t.extents["block"][pieces]] != 0]
    starts = t.extents["start"][pieces].astype(np.int64)
    sizes = frame_sizes[t.extents["frame"][pieces]]
    by_place = np.argsort(np.where(starts < room, starts, room + sizes), kind="stable")
    pieces, starts, sizes = pieces[by_place], starts[by_place], sizes[by_place]
    order, places = np.empty_like(pieces), np.empty_like(pieces)
    moves.plan(starts, sizes, int((starts < room).sum()), room, order, places)
    moving = starts[order] != places
    pieces, places, sizes = pieces[order[moving]], places[moving], sizes[order[moving]]
    total, done = int(sizes.sum()), 0
    cuts = np.searchsorted(np.cumsum(sizes), np.arange(_STEP, total, _STEP))
    for step in zip(*(np.split(column, cuts) for column in (pieces, places, sizes)), strict=True):
        moves.move_all(t, memory.move, memory.slots, *step)
        done += int(step[2].sum())
        progress(done * GRANULE, total * GRANULE)
