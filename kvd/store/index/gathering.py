"""Makes room for a slot in a pool that tenants share, and evicts nothing that a share protects.

A slot is contiguous, and the free room may lie scattered among protected blocks. Those are then
slid down, one by one, until the holes have met. Leased blocks can slide too: whoever reads a slot
has a pin of its own.
"""

from typing import Any

from kvd.store import eviction
from kvd.store.eviction import Policy
from kvd.store.index import allocator, blocks, checksums, event_ring
from kvd.store.index.tables import GRANULE, Tables, size_of
from kvd.system.native import compiled, i64, intrinsic

LATER = -1

# What may go: borrowers' blocks, the claimant's own as well, or even retained ones of either.
_BORROWED, _OWN, _RETAINED = range(3)
_GRANULES_PER_EVICTION = 8  # sliding so many counts as one, in a call's budget
# For the last sixteenth of its share, a tenant slides at most this multiple of a slot's size.
_LAST_PART, _REACH = 16, 64


@compiled
def is_spent(t: Tables, budget: int) -> bool:
    """Whether this call has done so much that the event loop should get a turn."""
    return t.state[0].evictions + t.state[0].slid // _GRANULES_PER_EVICTION > budget


@compiled
def make_room(
    t: Tables,
    policy: Policy,
    claimant: int,
    frame: int,
    size: int,
    total: int,
    patient: bool,
    budget: int,
) -> int:
    """A slot of `size` granules, for a block that lacks `total`. Or 0, or LATER.

    A `patient` claimant would rather wait for others' pins to end than lose blocks of its own.
    """
    state, account = t.state[0], t.accounts[claimant]
    slack = account.share - account.used - total
    own = account.used - account.pinned if slack < 0 or not patient else 0
    if state.free + _borrowed(t, claimant) + own < total:
        return 0
    victim = eviction.victim_for(t, policy, claimant, total)
    origin = i64(t.blocks[victim].first) or allocator.large_hole(t)
    if not _find_stretch(t, origin, size, claimant, i64(_RETAINED), state.capacity):
        return 0
    if state.evicting_for != size:
        state.evicting_for, state.free_target = size, state.free + 2 * size
    while victim and state.free < state.free_target:
        if is_spent(t, budget):
            return LATER
        blocks.drop(t, policy, victim, True)
        extent = allocator.allocate(t, size, frame)
        if extent:
            return extent
        victim = eviction.victim_for(t, policy, claimant, total)
    while not is_spent(t, budget):
        # After a pause, the hole that has been gathered so far is found again by its size.
        origin, level, start = allocator.large_hole(t), i64(_BORROWED), i64(0)
        slack = account.share - account.used - total
        is_owed = slack >= account.share // _LAST_PART
        if slack >= 0:
            reach = state.capacity if is_owed else _REACH * size
            start = _find_stretch(t, origin, size, claimant, level, reach)
        if not start and is_owed and patient:
            return 0
        while not start and level < _RETAINED:
            level += 1
            start = _find_stretch(t, origin, size, claimant, level, state.capacity)
        if not start:
            return 0
        if _gather(t, policy, start, size, claimant, level, budget):
            return allocator.allocate(t, size, frame)
    return LATER


@compiled
def _borrowed(t: Tables, claimant: int) -> int:
    """The granules that other tenants have above their shares, as far as they are not pinned."""
    total = 0
    for number in range(t.state[0].accounts):
        account = t.accounts[number]
        if number != claimant:
            total += max(account.used - max(account.share, account.pinned), 0)
    return total


@compiled
def _may_go(t: Tables, block: int, claimant: int, level: int) -> bool:
    row = t.blocks[block]
    account = t.accounts[row.account]
    if row.pins or (row.retained and level < _RETAINED):
        return False
    return level >= _OWN if row.account == claimant else account.used > account.share


@compiled
def _is_fixed(t: Tables, extent: int) -> bool:
    """Whether a copy may be touching this slot."""
    block = t.extents[extent].block
    row = t.blocks[block]
    return not block or i64(row.pins) > i64(row.leases) + i64(row.placing)


@compiled
def _find_stretch(t: Tables, origin: int, size: int, claimant: int, level: int, reach: int) -> int:
    """Where a stretch begins that has no fixed slot, and `size` granules that are free or may go.

    It looks upwards from `origin`, and then from the pool's start. It gives up, with 0, after
    `reach` granules of other slots.
    """
    extent, passed = origin, 0
    for _ in range(2):
        start, span = i64(0), 0
        while extent:
            row = t.extents[extent]
            if row.frame and _is_fixed(t, extent):
                start, span = i64(0), 0
            elif not row.frame or _may_go(t, i64(row.block), claimant, level):
                start, span = start or extent, span + size_of(t, extent)
                if span >= size:
                    return start
            else:
                passed += size_of(t, extent)
                if passed > reach and reach < t.state[0].capacity:
                    return 0
            extent = i64(row.after)
        extent = i64(t.extents[0].after)
    return 0


@compiled
def _gather(
    t: Tables, policy: Policy, start: int, size: int, claimant: int, level: int, budget: int
) -> bool:
    """Grow a hole upwards from `start`. False if it must pause, or if what may go has changed."""
    # Dropping a block may merge away the rows around it, so the walk goes on from a live slot.
    anchor = i64(t.extents[start].before)
    if anchor and not t.extents[anchor].frame:
        anchor = i64(t.extents[anchor].before)
    while True:
        hole, extent = i64(0), i64(t.extents[anchor].after)
        if extent and not t.extents[extent].frame:
            hole, extent = extent, i64(t.extents[extent].after)
            if size_of(t, hole) >= size:
                allocator.offer_first(t, hole)
                return True
        if not extent or _is_fixed(t, extent) or is_spent(t, budget):
            return False
        owner = i64(t.extents[extent].block)
        if _may_go(t, owner, claimant, level):
            while anchor and (not t.extents[anchor].frame or t.extents[anchor].block == owner):
                anchor = i64(t.extents[anchor].before)
            number = i64(t.blocks[owner].account)
            blocks.drop(t, policy, owner, True)
            if number != claimant and t.accounts[number].used <= t.accounts[number].share:
                return False
        else:
            if hole:
                _slide(t, hole, extent)
            anchor = extent


@compiled
def _slide(t: Tables, hole: int, extent: int) -> None:
    """Move a piece to the start of the hole below it. A crash meanwhile loses only that piece."""
    state, slot, size = t.state[0], t.extents[extent], size_of(t, extent)
    filled, source = slot.filled, i64(slot.start)
    checksums.empty(t, extent)
    allocator.swap(t, hole, extent)
    state.slid += _GRANULES_PER_EVICTION
    if not filled:
        return
    target = state.address + i64(slot.start) * GRANULE
    _move_bytes(target, state.address + source * GRANULE, size * GRANULE)
    checksums.fill(t, extent, filled)
    state.slid += size
    # The disk's writer reads without a pin, and starts again at any event of its block.
    if t.names[slot.block].space:
        name, kind = t.names[slot.block], i64(event_ring.STORED)
        event_ring.append(state, t.events, name, i64(slot.block), kind)


@intrinsic
def _move_bytes(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    """memmove, between two addresses."""
    from numba.core import cgutils, types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, of = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memmove(builder, to, of, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate
