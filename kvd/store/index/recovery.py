"""Rebuilds the index from what the pool holds, however its last owner ended.

Only committed pieces of named blocks are kept. A slot that was reserved or in quarantine becomes
free: whatever could still write to it died with the process.
"""

import numpy as np

from kvd.store import eviction
from kvd.store.eviction import Policy
from kvd.store.index import allocator, blocks, checksums, hash_table
from kvd.store.index.catalog import Catalog
from kvd.store.index.tables import MAX_IDS, Tables, granules
from kvd.system.native import compiled, i64


def recover(t: Tables, policy: Policy, catalog: Catalog) -> None:
    """Check the tables, and rebuild them. Raises ValueError, before any change, if damaged."""
    sizes, spaces, lengths = (np.zeros(MAX_IDS, np.int64) for _ in range(3))
    for number, frame in catalog.frames.items():
        sizes[number] = granules(frame.size)
        spaces[number] = catalog.find(frame.space)
        lengths[number] = frame.space.block_tokens
    block_rows, extent_rows = t.marks[0].item()
    if block_rows > t.state["block_limit"][0] or extent_rows > t.state["extent_limit"][0]:
        raise ValueError("the index is longer than the memory behind it")
    extents = t.extents[:extent_rows]
    live = np.flatnonzero(extents["filled"])
    owners = extents["block"][live]
    if len(live) and (live[0] == 0 or owners.min() < 1 or owners.max() >= block_rows):
        raise ValueError("a piece belongs to no block")
    owner_spaces = t.names["space"][owners]
    live, owner_spaces = live[owner_spaces != 0], owner_spaces[owner_spaces != 0]
    if (spaces[extents["frame"][live]] != owner_spaces).any():
        raise ValueError("a piece belongs to another model than its block")
    if not checksums.all_intact(t, live):
        raise ValueError("a piece's checksum is wrong")
    live = live[np.argsort(extents["start"][live], kind="stable")]
    frames, length = extents["frame"][live], extents["length"][live]
    if ((length < 1) | (length > lengths[frames])).any():
        raise ValueError("a piece has more tokens than a block")
    starts = extents["start"][live].astype(np.int64)
    if (starts + sizes[frames] > np.append(starts[1:], t.state["capacity"])[: len(live)]).any():
        raise ValueError("pieces overlap")
    kept = np.zeros(max(extent_rows, 1), np.bool_)
    kept[live] = True
    if not _rebuild(t, policy, live, kept, sizes):
        raise ValueError("the index has no row for a hole")


@compiled
def _rebuild(
    t: Tables, policy: Policy, live: np.ndarray, kept: np.ndarray, sizes: np.ndarray
) -> bool:
    """Rebuild the tables around the `live` pieces, in address order. False if rows run out."""
    state, marks = t.state[0], t.marks[0]
    marks.blocks, marks.extents = max(i64(marks.blocks), 1), len(kept)
    state.buckets = 1
    t.extents[0].before = t.extents[0].after = t.extents[0].frame = t.names[0].space = 0
    for extent in range(len(kept) - 1, 0, -1):
        if not kept[extent]:
            checksums.empty(t, extent)
            t.extents[extent].next = state.unused_extent
            state.unused_extent = extent
    last, end = i64(0), i64(0)
    for i in range(len(live) + 1):
        extent = live[i] if i < len(live) else 0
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
            _restore_piece(t, extent, sizes[t.extents[extent].frame])
            last, end = extent, start + sizes[t.extents[extent].frame]
        if hole:
            allocator.list_hole(t, hole)
    # Backwards: chains were stored upwards, and should lose their tails first.
    for block in range(i64(marks.blocks) - 1, 0, -1):
        if t.blocks[block].first:
            hash_table.insert(t, block)
            eviction.admit(t, policy, block)
        else:
            t.names[block].space = 0
            hash_table.recycle(t, block)
    return True


@compiled
def _restore_piece(t: Tables, extent: int, size: int) -> None:
    block = i64(t.extents[extent].block)
    usage = t.usage[t.names[block].space]
    usage.blocks += not t.blocks[block].first
    usage.granules += size
    t.blocks[block].size += size
    blocks.link(t, block, extent)
    t.state[0].frame_slots[t.extents[extent].frame] += 1
    t.state[0].stored += size
