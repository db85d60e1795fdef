"""Reserves slots, and evicts to make room for them."""

import numpy as np

from kvd.native import compiled, i64
from kvd.store import allocator, blocks
from kvd.store.eviction import Policy
from kvd.store.tables import Tables, size_of

# A call returns after about this many evictions, so that the event loop can breathe.
_EVICTIONS_PER_CALL = 1024
_LATER = -1


@compiled
def reserve(
    t: Tables,
    policy: Policy,
    rows: np.ndarray,
    frames: np.ndarray,
    length: int,
    private: bool,
    extents: np.ndarray,
) -> tuple[int, bool]:
    """Give each block a slot for each (frame, granules) in `frames`, in `extents[block, frame]`.

    A block's slot with the same frame is used again, so a block that is written layer by layer has
    one piece. Private slots are always new, and join their block only when they are committed.
    Returns how many leading blocks have all their slots, and whether the pool is full.
    """
    budget = t.state[0].evictions + _EVICTIONS_PER_CALL
    for i in range(len(rows)):
        if t.state[0].evictions > budget:
            return i, False
        for j in range(len(frames)):
            frame, size = frames[j, 0], frames[j, 1]
            if not extents[i, j] and not private:
                extents[i, j] = _existing(t, rows[i], frame, length)
            if extents[i, j]:
                continue
            extent = _make_room(t, policy, size, frame, budget)
            if extent == _LATER:
                return i, False
            t.state[0].making = 0
            if not extent:
                return i, True
            t.extents[extent].length = length
            if not private:
                blocks.link(t, rows[i], extent)
            extents[i, j] = extent
    return len(rows), False


@compiled
def free_all(t: Tables, extents: np.ndarray) -> None:
    """Free the private slots that were never committed."""
    for extent in extents:
        if extent and not t.extents[extent].block:
            allocator.free(t, extent)


@compiled
def _existing(t: Tables, block: int, frame: int, length: int) -> int:
    extent = i64(t.blocks[block].first)
    while extent and (t.extents[extent].frame != frame or t.extents[extent].length != length):
        extent = i64(t.extents[extent].next)
    return extent


@compiled
def _make_room(t: Tables, policy: Policy, size: int, frame: int, budget: int) -> int:
    """A slot, 0 if there is no room, or _LATER once the count of evictions passes `budget`."""
    state = t.state[0]
    extent = allocator.allocate(t, size, frame)
    if extent or size > state.capacity:
        return extent
    # The policy's victims come first. Where they lie scattered, evicting until holes happen to meet
    # could empty the pool, so after twice the size it is the neighbours' turn.
    if state.making != size:
        state.making, state.enough = size, state.free + 2 * size
    hole = i64(0)
    while state.free < state.enough:
        if state.evictions > budget:
            return _LATER
        left = blocks.evict_one(t, policy)
        if not left:
            return 0
        hole = left
        extent = allocator.allocate(t, size, frame)
        if extent:
            return extent
    _clear_window(t, policy, size, hole)
    return allocator.allocate(t, size, frame)


@compiled
def _clear_window(t: Tables, policy: Policy, size: int, origin: int) -> None:
    """Evict the owners of `size` granules in a row, as near as can be below `origin`.

    Below, because a chain is stored upwards and should lose its tail first.
    """
    extent, span, laps = origin, 0, 0
    while span < size:
        row = t.extents[extent]
        movable = extent and (not row.frame or (row.block and not t.blocks[row.block].pins))
        span = span + size_of(t, extent) if movable else 0
        laps += not extent
        if laps == 2:
            return
        if span < size:
            extent = i64(row.before)
    # Dropping a block may merge away the rows around it, so the walk goes on from a live slot.
    end = t.extents[extent].start + size
    anchor = i64(t.extents[extent].before)
    if anchor and not t.extents[anchor].frame:
        anchor = i64(t.extents[anchor].before)
    while True:
        extent = i64(t.extents[anchor].after)
        if extent and not t.extents[extent].frame:
            extent = i64(t.extents[extent].after)
        if not extent or t.extents[extent].start >= end:
            return
        owner = i64(t.extents[extent].block)
        while anchor and (not t.extents[anchor].frame or t.extents[anchor].block == owner):
            anchor = i64(t.extents[anchor].before)
        blocks.drop(t, policy, owner, True)
