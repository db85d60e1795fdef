"""Reserves slots, and evicts blocks for them when the pool is full."""

import numpy as np

from kvd.store import eviction
from kvd.store.eviction import Policy
from kvd.store.index import allocator, blocks, gathering
from kvd.store.index.gathering import LATER
from kvd.store.index.tables import Tables, size_of
from kvd.system.native import compiled, i64

# A call returns after about this many evictions, so that the event loop gets a turn.
_EVICTIONS_PER_CALL = 128
# So that a GPU gets slots on its NUMA node, up to this part of the pool may stand free on others.
_IDLE_PART = 32
# A search among retained blocks ends after so many runs that were too short. Else each slot of a
# put could cost a walk over the whole pool.
_SPARING_RUNS = 4096
ANY_ZONE = -1

# Why `reserve` stopped: it is done or has used its turn, the pool is full, or leases are capped.
PAUSED, FULL, CAPPED = range(3)


@compiled
def reserve(
    t: Tables,
    policy: Policy,
    rows: np.ndarray,
    frames: np.ndarray,
    length: int,
    private: bool,
    patient: bool,
    zone: int,
    extents: np.ndarray,
) -> tuple[int, int]:
    """Give each block a slot for each (frame, granules) in `frames`, in `extents[block, frame]`.

    A block's slot with the same frame is used again, so a block that is written layer by layer has
    one piece. Private slots are always new, and join their block only when they are committed.
    New slots are in `zone` if that costs little. `gathering.make_room` says what `patient` means.
    Returns how many leading blocks have all their slots, and why it stopped there.
    """
    state = t.state[0]
    budget, state.slid = state.evictions + _EVICTIONS_PER_CALL, 0
    for i in range(len(rows)):
        if gathering.is_spent(t, budget):
            return i, PAUSED
        block, slots = rows[i], extents[i]
        for j in range(len(frames)):
            if not slots[j] and not private:
                slots[j] = _existing(t, block, frames[j, 0], length)
        lacking, claimant = _lacking(frames, slots)[2], i64(t.blocks[block].account)
        if not blocks.may_grow(t, block, lacking):
            return i, CAPPED
        # Borrowed room must come back soon, and a private slot's writer may hang.
        is_bounded = state.accounts > 1 and lacking > 0 and (private or state.recalls > 0)
        if is_bounded and t.accounts[claimant].pinned + lacking > t.accounts[claimant].share:
            return i, FULL
        for j in range(len(frames)):
            if slots[j]:
                continue
            frame, size, extent = frames[j, 0], frames[j, 1], i64(0)
            if zone != ANY_ZONE:
                extent = _in_zone(t, policy, claimant, zone, frames, slots, j, budget)
            extent = extent or allocator.allocate(t, size, frame)
            if not extent and state.accounts == 1:
                extent = _evict_for(t, policy, frames, slots, j, budget)
            elif not extent:
                extent = gathering.make_room(
                    t, policy, claimant, frame, size, lacking, patient, budget
                )
            if extent == LATER:
                return i, PAUSED
            state.evicting_for = 0
            if not extent:
                return i, FULL
            t.extents[extent].length = length
            blocks.resize(t, block, size)
            lacking -= size
            if not private:
                blocks.link(t, block, extent)
            slots[j] = extent
    return len(rows), PAUSED


@compiled
def disown(t: Tables, rows: np.ndarray, extents: np.ndarray) -> None:
    """Stop counting private slots, one for each row, that will never join their blocks."""
    for i in range(len(rows)):
        blocks.resize(t, rows[i], -size_of(t, extents[i]))


@compiled
def free_all(t: Tables, extents: np.ndarray) -> None:
    """Free slots that belong to no block."""
    for extent in extents:
        allocator.free(t, extent)


@compiled
def _existing(t: Tables, block: int, frame: int, length: int) -> int:
    """A block's slot with this frame and length, or 0."""
    extent = i64(t.blocks[block].first)
    while extent and (t.extents[extent].frame != frame or t.extents[extent].length != length):
        extent = i64(t.extents[extent].next)
    return extent


@compiled
def _lacking(frames: np.ndarray, slots: np.ndarray) -> tuple[int, int, int]:
    """The slots that a block has yet to get: their number, the largest one's size, and the sum."""
    count, largest, total = 0, 0, 0
    for j in range(len(frames)):
        if not slots[j]:
            count, largest, total = count + 1, max(largest, frames[j, 1]), total + frames[j, 1]
    return count, largest, total


@compiled
def _in_zone(
    t: Tables,
    policy: Policy,
    claimant: int,
    zone: int,
    frames: np.ndarray,
    slots: np.ndarray,
    j: int,
    budget: int,
) -> int:
    """A block's slot `j` in a zone, 0, or LATER. It evicts ahead, but in the policy's order.

    The holes that this leaves in other zones are for the GPUs there.
    """
    state, frame, size = t.state[0], frames[j, 0], frames[j, 1]
    extent = allocator.allocate_in(t, zone, size, frame)
    while not extent and state.free < state.capacity // _IDLE_PART:
        count, largest, total = _lacking(frames, slots)
        victim = eviction.victim_for(t, policy, claimant, total)
        if not victim or t.blocks[victim].retained:
            return 0
        if not _find_window(t, i64(t.blocks[victim].first), largest, 2 * count - 1, i64(0)):
            return 0
        if state.evictions > budget:
            return LATER
        blocks.drop(t, policy, victim, True)
        extent = allocator.allocate_in(t, zone, size, frame)
    return extent


@compiled
def _evict_for(
    t: Tables, policy: Policy, frames: np.ndarray, slots: np.ndarray, j: int, budget: int
) -> int:
    """Evict until a block's slot `j` fits. Returns it, or LATER once evictions pass `budget`.

    Returns 0, and evicts nothing, unless all the slots that the block lacks will fit. It is for a
    pool without tenants.
    """
    state, frame, size = t.state[0], frames[j, 0], frames[j, 1]
    victim = eviction.victim(t, policy, i64(0))
    origin = i64(t.blocks[victim].first)
    count, largest, total = _lacking(frames, slots)
    # Wherever a slot comes to lie, it spoils at most two windows for the others.
    if not victim or not _find_window(t, origin, largest, 2 * count - 1, i64(0)):
        window = _window_to_clear(t, origin, total) if victim and count > 1 else 0
        if not window:
            return 0
        _clear_window(t, policy, window, total)
        return allocator.allocate(t, size, frame)
    # The policy's victims come first. Where they lie scattered, evicting until holes happen to meet
    # could empty the pool, so after twice the size it is the neighbours' turn.
    if state.evicting_for != size:
        state.evicting_for, state.free_target = size, state.free + 2 * size
    while victim and state.free < state.free_target:
        if state.evictions > budget:
            return LATER
        origin = blocks.drop(t, policy, victim, True)
        extent = allocator.allocate(t, size, frame)
        if extent:
            return extent
        victim = eviction.victim(t, policy, i64(0))
    _clear_window(t, policy, _window_to_clear(t, origin, size), size)
    return allocator.allocate(t, size, frame)


@compiled
def _window_to_clear(t: Tables, origin: int, size: int) -> int:
    """A window of `size` granules, if possible without retained blocks, or 0."""
    sparing = 0 < t.accounts[0].retained <= t.accounts[0].retention_limit
    window = _find_window(t, origin, size, i64(1), i64(1)) if sparing else 0
    return window or _find_window(t, origin, size, i64(1), i64(0))


@compiled
def _find_window(t: Tables, origin: int, size: int, nth: int, sparing: int) -> int:
    """The first extent of the `nth` run of `size` granules without a pin, down from `origin`.

    Down, because a chain is stored upwards and should lose its tail first. Returns 0 if the pool
    has fewer such runs. If `sparing`, a retained block ends a run too, and it may give up.
    """
    extent, runs = origin, 0
    for _ in range(2):  # from `origin`, and then from the pool's end
        span, found = 0, 0
        while extent:
            row = t.extents[extent]
            owner = t.blocks[row.block if row.frame else 0]
            if not row.frame or (row.block and not owner.pins and not (sparing and owner.retained)):
                span += size_of(t, extent)
                if found + span // size >= nth:
                    return extent
            else:
                runs += span > 0
                if sparing and runs > _SPARING_RUNS:
                    return 0
                span, found = 0, found + span // size
            extent = i64(row.before)
        extent = i64(t.extents[0].before)
    return 0


@compiled
def _clear_window(t: Tables, policy: Policy, extent: int, size: int) -> None:
    """Evict the owners of `size` granules in a row, from an extent upwards."""
    if not t.extents[extent].frame:
        allocator.offer_first(t, extent)  # it may be enough as it is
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
