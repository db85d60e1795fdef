"""Cuts the pool into slots of any size. Holes merge, and are listed by zone and size class.

A slot is contiguous, so a piece is one run for DMA and the network.
"""

from kvd.store.index import checksums
from kvd.store.index.tables import BINS, Tables, size_of
from kvd.system.native import compiled, fence, i64


@compiled
def allocate(t: Tables, size: int, frame: int) -> int:
    """A reserved slot of `size` granules, or 0."""
    for zone in range(len(t.bins)):
        hole = _find(t, zone, size)
        if hole:
            return _take(t, hole, size, frame)
    return 0


@compiled
def allocate_in(t: Tables, zone: int, size: int, frame: int) -> int:
    """As `allocate`, but the slot starts in this zone."""
    hole = _find(t, zone, size)
    if hole:
        return _take(t, hole, size, frame)
    hole, start = i64(t.straddlers[zone]), zone * t.state[0].zone_size
    if not hole or t.extents[hole].start + size_of(t, hole) < start + size:
        return 0
    upper = new_extent(t)
    if not upper:
        return 0
    _unlist(t, hole)
    t.extents[upper].start = start
    link_after(t, hole, upper)
    list_hole(t, upper)
    slot = _take(t, upper, size, frame)
    if not slot:  # there was no row for the rest, and two holes must not touch
        _unlist(t, upper)
        _drop_extent(t, upper)
    list_hole(t, hole)
    return slot


@compiled
def _take(t: Tables, hole: int, size: int, frame: int) -> int:
    """Make a slot of the start of a hole. Returns 0 if the index has no row for the rest."""
    state = t.state[0]
    rest = i64(0)
    if size_of(t, hole) > size:
        rest = new_extent(t)
        if not rest:
            return 0
    _unlist(t, hole)
    if rest:
        t.extents[rest].start = t.extents[hole].start + size
        link_after(t, hole, rest)
        list_hole(t, rest)
    slot = t.extents[hole]
    slot.frame, slot.block, slot.next = frame, 0, 0
    state.frame_slots[frame] += 1
    state.free -= size
    state.reserved += size
    return hole


@compiled
def free(t: Tables, extent: int) -> int:
    """Give a slot back. Returns the hole that it became part of."""
    state, slot = t.state[0], t.extents[extent]
    size = size_of(t, extent)
    if slot.filled:
        state.stored -= size
    else:
        state.reserved -= size
    state.free += size
    state.frame_slots[slot.frame] -= 1
    checksums.empty(t, extent)
    slot.frame = 0
    before, after = i64(slot.before), i64(slot.after)
    if after and not t.extents[after].frame:
        _unlist(t, after)
        _drop_extent(t, after)
    if before and not t.extents[before].frame:
        _unlist(t, before)
        _drop_extent(t, extent)
        extent = before
    list_hole(t, extent)
    return extent


@compiled
def swap(t: Tables, hole: int, extent: int) -> None:
    """Let a slot and the hole below it change places. The bytes are the caller's to move."""
    row, slot, size = t.extents[hole], t.extents[extent], size_of(t, extent)
    after = i64(slot.after)
    _unlist(t, hole)
    if after and not t.extents[after].frame:
        _unlist(t, after)
        _drop_extent(t, after)
    t.extents[row.before].after, slot.before = extent, row.before
    slot.start, row.start = row.start, row.start + size
    link_after(t, extent, hole)
    list_hole(t, hole)


@compiled
def large_hole(t: Tables) -> int:
    """A hole of the largest size class that has any, or 0."""
    for size_class in range(BINS - 1, -1, -1):
        for zone in range(len(t.bins)):
            if t.bins[zone, size_class]:
                return i64(t.bins[zone, size_class])
    return 0


@compiled
def new_extent(t: Tables) -> int:
    state, marks = t.state[0], t.marks[0]
    extent = state.unused_extent
    if extent:
        state.unused_extent = t.extents[extent].next
    elif marks.extents < state.extent_limit:
        extent = i64(marks.extents)
        t.extents[extent].filled = 0
        fence()
        marks.extents = extent + 1
    else:
        return 0
    t.extents[extent].frame = 0
    return extent


@compiled
def link_after(t: Tables, before: int, extent: int) -> None:
    after = t.extents[before].after
    t.extents[extent].before, t.extents[extent].after = before, after
    t.extents[before].after = t.extents[after].before = extent


@compiled
def list_hole(t: Tables, hole: int) -> None:
    zone, size_class = _straddle(t, hole, hole), _size_class(size_of(t, hole))
    first = t.bins[zone, size_class]
    t.extents[hole].block, t.extents[hole].next = 0, first
    if first:
        t.extents[first].block = hole
    t.bins[zone, size_class] = hole


@compiled
def offer_first(t: Tables, hole: int) -> None:
    """Put a hole at the head of its list, since `allocate` tries only the first few."""
    _unlist(t, hole)
    list_hole(t, hole)


@compiled
def _unlist(t: Tables, hole: int) -> None:
    zone = _straddle(t, hole, i64(0))
    previous, following = t.extents[hole].block, t.extents[hole].next
    if previous:
        t.extents[previous].next = following
    else:
        t.bins[zone, _size_class(size_of(t, hole))] = following
    if following:
        t.extents[following].block = previous


@compiled
def _drop_extent(t: Tables, extent: int) -> None:
    row = t.extents[extent]
    t.extents[row.before].after, t.extents[row.after].before = row.after, row.before
    row.next = t.state[0].unused_extent
    t.state[0].unused_extent = extent


@compiled
def _straddle(t: Tables, hole: int, straddler: int) -> int:
    """Set the straddler of each zone that a hole reaches into. Returns the zone of its start."""
    if len(t.bins) == 1:
        return 0
    start, zone_size = i64(t.extents[hole].start), t.state[0].zone_size
    for zone in range(start // zone_size + 1, (start + size_of(t, hole) - 1) // zone_size + 1):
        t.straddlers[zone] = straddler
    return start // zone_size


@compiled
def _find(t: Tables, zone: int, size: int) -> int:
    own = _size_class(size)
    # Holes of the size's own class may be too small, so only a few are tried.
    hole = i64(t.bins[zone, own])
    for _ in range(8):
        if not hole or size_of(t, hole) >= size:
            break
        hole = i64(t.extents[hole].next)
    if hole and size_of(t, hole) >= size:
        return hole
    for larger in range(own + 1, BINS):
        if t.bins[zone, larger]:
            return i64(t.bins[zone, larger])
    return 0


@compiled
def _size_class(size: int) -> int:
    """The bin of a hole of this size. There are eight for each doubling."""
    doublings = 0
    while size >= 16:
        size >>= 1
        doublings += 1
    return 8 * doublings + size
