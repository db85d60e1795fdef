"""Rebuilds the index from what the pool holds, however its last owner ended.

Only committed pieces of named blocks are kept. A slot that was reserved or in quarantine becomes
free: whatever could still write to it died with the process. Engines wait for this, so its passes
run side by side, each on fields of its own.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from kvd.store import eviction
from kvd.store.eviction import Policy
from kvd.store.index import allocator, blocks, checksums, hash_table
from kvd.store.index.catalog import Catalog
from kvd.store.index.tables import MAX_IDS, Tables, granules
from kvd.system.native import compiled, i64

_THREADS = 4
_FRAME = np.dtype([("size", "i8"), ("space", "i8"), ("tokens", "i8")])
_NOWHERE = np.uint64(2**64 - 1)  # a piece's place is its start, and below that 32 bits of its row
_SOUND, _NO_BLOCK, _OTHER_MODEL, _CHECKSUM, _TOKENS = range(5)
_DAMAGE = {
    _NO_BLOCK: "a piece belongs to no block",
    _OTHER_MODEL: "a piece belongs to another model than its block",
    _CHECKSUM: "a piece's checksum is wrong",
    _TOKENS: "a piece has more tokens than a block",
}


def recover(t: Tables, policy: Policy, catalog: Catalog, expect: Callable[[int], None]) -> None:
    """Check the tables, and rebuild them. Raises ValueError if they are damaged.

    `expect` puts memory behind so many more rows.
    """
    frames = np.zeros(MAX_IDS, _FRAME)
    for number, frame in catalog.frames.items():
        frames[number] = granules(frame.size), catalog.find(frame.space), frame.space.block_tokens
    expect(0)
    block_rows, extent_rows = t.marks[0].item()
    if block_rows > t.state["block_limit"][0] or extent_rows > t.state["extent_limit"][0]:
        raise ValueError("the index is longer than the memory behind it")
    places = np.empty(extent_rows, np.uint64)
    bounds = [extent_rows * part // _THREADS for part in range(_THREADS + 1)]
    with ThreadPoolExecutor(_THREADS, "recovery") as threads:
        checks = threads.map(
            lambda rows: _check(t, frames, places, *rows), itertools.pairwise(bounds)
        )
        if damage := max(checks):
            raise ValueError(_DAMAGE[damage])
        kept = places != _NOWHERE
        t.marks[0] = max(block_rows, 1), max(extent_rows, 1)
        restored = threads.submit(_restore_blocks, t, policy, frames, kept, threads)
        try:
            _restore_slots(t, frames, places, kept, expect)
        finally:
            restored.result()


def _restore_slots(
    t: Tables,
    frames: np.ndarray,
    places: np.ndarray,
    kept: np.ndarray,
    expect: Callable[[int], None],
) -> None:
    places.sort()
    places = places[: np.count_nonzero(kept)]
    if (holes := _count_holes(t, frames, places)) < 0:
        raise ValueError("pieces overlap")
    expect(max(holes + len(places) + 1 - len(kept), 0))
    if not _link_slots(t, frames, places, kept):
        raise ValueError("the index has no row for a hole")


def _restore_blocks(
    t: Tables, policy: Policy, frames: np.ndarray, kept: np.ndarray, threads: Executor
) -> None:
    count = _link_pieces(t, frames, kept)
    hashed = threads.submit(_hash_blocks, t, count)
    eviction.admit_recovered(t, policy)
    hashed.result()


@compiled
def _check(t: Tables, frames: np.ndarray, places: np.ndarray, first: int, stop: int) -> int:
    """Check these rows of extents, and note the place of each that is kept. Returns the damage."""
    block_rows = i64(t.marks[0].blocks)
    for extent in range(first, stop):
        slot, places[extent] = t.extents[extent], _NOWHERE
        if not slot.filled:
            continue
        if not extent or not slot.block or i64(slot.block) >= block_rows:
            return _NO_BLOCK
        space = i64(t.names[slot.block].space)
        if space:
            if frames[slot.frame].space != space:
                return _OTHER_MODEL
            if not checksums.is_intact(t, extent):
                return _CHECKSUM
            if not slot.length or i64(slot.length) > frames[slot.frame].tokens:
                return _TOKENS
            places[extent] = np.uint64(slot.start) << np.uint64(32) | np.uint64(extent)
    return _SOUND


@compiled
def _count_holes(t: Tables, frames: np.ndarray, places: np.ndarray) -> int:
    """The holes around the pieces in these sorted places, or -1 if they overlap."""
    holes, end = 0, i64(0)
    for place in places:
        slot = t.extents[np.uint32(place)]
        if i64(slot.start) < end:
            return -1
        holes += i64(slot.start) > end
        end = i64(slot.start) + frames[slot.frame].size
    return -1 if end > t.state[0].capacity else holes + (end < t.state[0].capacity)


@compiled
def _link_slots(t: Tables, frames: np.ndarray, places: np.ndarray, kept: np.ndarray) -> bool:
    """Put the pieces in address order, with holes between them. False if rows run out."""
    state = t.state[0]
    t.extents[0].before = t.extents[0].after = t.extents[0].frame = 0
    for extent in range(len(kept) - 1, 0, -1):
        if not kept[extent]:
            checksums.empty(t, extent)
            t.extents[extent].frame = 0  # else the catalog's sweep takes it for a slot
            t.extents[extent].next = state.unused_extent
            state.unused_extent = extent
    last, end = i64(0), i64(0)
    for i in range(len(places) + 1):
        extent = i64(np.uint32(places[i])) if i < len(places) else 0
        start = i64(t.extents[extent].start) if extent else state.capacity
        hole = i64(0)
        if start > end:
            hole = allocator.new_extent(t)
            if not hole:
                return False
            t.extents[hole].start = end
            allocator.link_after(t, last, hole)
            state.free += start - end
        if extent:
            allocator.link_after(t, hole or last, extent)
            last, end = extent, start + frames[t.extents[extent].frame].size
        if hole:
            allocator.list_hole(t, hole)
    return True


@compiled
def _link_pieces(t: Tables, frames: np.ndarray, kept: np.ndarray) -> int:
    """Give the blocks their pieces, and count those. Returns how many blocks have any."""
    count, stored = 0, 0
    for extent in range(len(kept)):
        if kept[extent]:
            block, frame = i64(t.extents[extent].block), t.extents[extent].frame
            size, is_first = frames[frame].size, not t.blocks[block].first
            usage = t.usage[frames[frame].space]
            usage.blocks += is_first
            usage.granules += size
            t.blocks[block].size += size
            blocks.link(t, block, extent)
            t.state[0].frame_slots[frame] += 1
            count, stored = count + is_first, stored + size
    t.state[0].stored = stored
    return count


@compiled
def _hash_blocks(t: Tables, count: int) -> None:
    """Make the `count` blocks findable, and free the other rows. No bucket has to be split."""
    t.state[0].names, t.state[0].buckets = count, max(count, 1)
    t.names[0].space = 0
    for block in range(i64(t.marks[0].blocks) - 1, 0, -1):
        if t.blocks[block].first:
            hash_table.push(t, block)
        else:
            t.names[block].space = 0
            hash_table.recycle(t, block)
