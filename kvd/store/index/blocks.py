"""A block's life: pinned, given pieces, committed, and dropped whole."""

import numpy as np

from kvd.store import eviction
from kvd.store.eviction import Policy
from kvd.store.index import allocator, checksums, event_ring, hash_table
from kvd.store.index.tables import Tables, size_of
from kvd.system.native import compiled, i64

_WHOLE = 1 << 24  # coarse enough that equal sums of unlike parts come out equal


@compiled
def pin(t: Tables, rows: np.ndarray) -> None:
    for block in rows:
        if block:
            _pin(t, block)


@compiled
def _pin(t: Tables, block: int) -> None:
    row = t.blocks[block]
    if not row.pins:
        t.accounts[row.account].pinned += i64(row.size)
    row.pins += 1


@compiled
def pin_or_create(t: Tables, policy: Policy, space: int, keys: np.ndarray, rows: np.ndarray) -> int:
    """Pin a row for each key. Returns how many leading keys got one."""
    number = i64(t.state[0].account_of[space])
    for i in range(len(keys)):
        block = hash_table.find(t, space, keys[i])
        while not block:
            if not _may_have_row(t, number):
                return i
            block = hash_table.create(t, space, keys[i])
            if block:
                eviction.admit(t, policy, block)
                t.accounts[number].empty += 1
            elif not evict_one(t, policy, number):
                return i
        _pin(t, block)
        rows[i] = block
    return len(keys)


@compiled
def _may_have_row(t: Tables, number: int) -> bool:
    """The table has a row for each granule, and some to spare. Empty rows cannot be evicted."""
    account, accounts = t.accounts[number], t.state[0].accounts
    safe = account.empty + min(account.names - account.empty, account.share)
    return accounts == 1 or safe < account.share + (len(t.names) - t.state[0].capacity) // accounts


@compiled
def unpin(t: Tables, policy: Policy, rows: np.ndarray) -> int:
    """Take a pin off each block. With its last, one that is empty or was removed is dropped.

    Returns how far the final block is filled, for `eviction.release`.
    """
    for i in range(len(rows) - 1, -1, -1):
        if rows[i]:
            row = t.blocks[rows[i]]
            row.pins -= 1
            if not row.pins:
                t.accounts[row.account].pinned -= i64(row.size)
            if not row.pins and not (row.first and t.names[rows[i]].space):
                drop(t, policy, rows[i], False)
    return _filled(t, rows[len(rows) - 1]) if len(rows) else 0


@compiled
def _filled(t: Tables, block: int) -> int:
    """How much of a block is committed, up to `_WHOLE`, however its pieces are cut or overlap."""
    total, extent = 0.0, i64(t.blocks[block].first)
    while extent:
        layers, part = t.extents[extent].filled, t.state[0].layer_parts[t.extents[extent].frame]
        while layers:
            total, layers = total + part, layers & layers - np.uint64(1)
        extent = i64(t.extents[extent].next)
    return i64(min(total, 1.0) * _WHOLE + 0.5)


@compiled
def drop(t: Tables, policy: Policy, block: int, evicted: bool) -> int:
    """Remove an unpinned block. Returns a hole that it left, or 0."""
    eviction.forget(t, policy, block, evicted)
    if evicted:
        t.state[0].evictions += 1
        event_ring.append(t.state[0], t.events, t.names[block], block, i64(event_ring.EVICTED))
    unindex(t, block)
    hole, extent = i64(0), i64(t.blocks[block].first)
    while extent:
        following = i64(t.extents[extent].next)
        hole = allocator.free(t, extent)
        extent = following
    row = t.blocks[block]
    t.accounts[row.account].used -= i64(row.size)
    t.accounts[row.account].empty -= row.size == 0
    row.first = row.size = 0
    hash_table.recycle(t, block)
    return hole


@compiled
def unindex(t: Tables, block: int) -> None:
    """Take a block out of the index and the usage figures. Its memory stays as it is."""
    space, size = t.names[block].space, stored_size(t, block)
    if space and size:
        t.usage[space].blocks -= 1
        t.usage[space].granules -= size
    row = t.blocks[block]
    if row.retained:
        t.accounts[row.account].retained -= i64(row.size)
        row.retained = 0
    hash_table.erase(t, block)


@compiled
def set_retained(t: Tables, policy: Policy, rows: np.ndarray, retained: np.ndarray) -> None:
    """Say for each block whether it is retained. A row of 0 is no block."""
    for i in range(len(rows) - 1, -1, -1):
        row, wanted = t.blocks[rows[i]], i64(retained[i])
        if rows[i] and i64(row.retained) != wanted:
            t.accounts[row.account].retained += (2 * wanted - 1) * i64(row.size)
            row.retained = wanted
            if not wanted:
                eviction.stop_sparing(t, policy, rows[i])


@compiled
def evict_one(t: Tables, policy: Policy, claimant: int) -> int:
    """Evict a block for an account. Returns a hole that it left, or 0 if none may go."""
    block = eviction.victim_for(t, policy, claimant, i64(0)) or eviction.victim(t, policy, claimant)
    return drop(t, policy, block, True) if block else 0


@compiled
def stored_size(t: Tables, block: int) -> int:
    """The granules of a block's committed pieces."""
    size, extent = 0, i64(t.blocks[block].first)
    while extent:
        if t.extents[extent].filled:
            size += size_of(t, extent)
        extent = i64(t.extents[extent].next)
    return size


@compiled
def charge(t: Tables, block: int) -> int:
    """The granules that a block counts against the cap on leases, however many it has."""
    row = t.blocks[block]
    return i64(max(row.size, row.promised)) if row.leases else i64(0)


@compiled
def resize(t: Tables, block: int, change: int) -> None:
    """Note that a block has gained or lost slots."""
    row = t.blocks[block]
    account = t.accounts[row.account]
    account.leased -= charge(t, block)
    account.empty -= row.size == 0
    row.size += change
    account.empty += row.size == 0
    account.leased += charge(t, block)
    account.used += change
    account.pinned += change * (row.pins > 0)
    account.retained += change * i64(row.retained)
    if change > 0:
        eviction.advance(t, i64(row.account), change)


@compiled
def may_grow(t: Tables, block: int, more: int) -> bool:
    """Whether leases stay within their cap if a block gains so many granules."""
    row = t.blocks[block]
    account, more = t.accounts[row.account], i64(row.size) + more - charge(t, block)
    return not row.leases or account.leased + more <= t.state[0].lease_limit * account.part


@compiled
def link(t: Tables, block: int, extent: int) -> None:
    """Add a slot to its block, in the order of their frames, so that like blocks look alike."""
    slot = t.extents[extent]
    slot.block = block
    previous, following = i64(0), i64(t.blocks[block].first)
    while following and t.extents[following].frame < slot.frame:
        previous, following = following, i64(t.extents[following].next)
    slot.next = following
    if previous:
        t.extents[previous].next = extent
    else:
        t.blocks[block].first = extent


@compiled
def commit(t: Tables, rows: np.ndarray, extents: np.ndarray, word: np.uint64) -> None:
    """Mark the layers in `word` as written, in one slot of each block."""
    state = t.state[0]
    for i in range(len(rows)):
        slot = t.extents[extents[i]]
        if not slot.block:
            link(t, rows[i], extents[i])
        if not slot.filled:
            size = size_of(t, extents[i])
            state.reserved -= size
            state.stored += size
            count_piece(t, rows[i], size)
        checksums.fill(t, extents[i], word)
        event_ring.append(state, t.events, t.names[rows[i]], rows[i], i64(event_ring.STORED))


@compiled
def lack_layers(
    names: np.ndarray, slots: np.ndarray, rows: np.ndarray, extents: np.ndarray, word: np.uint64
) -> bool:
    """Whether no block has been removed, and its slot has none of the layers in `word`."""
    lacking = True
    for i in range(len(rows)):
        lacking &= (names[rows[i]].space != 0) & (slots[extents[i]].filled & word == 0)
    return lacking


@compiled
def count_piece(t: Tables, block: int, size: int) -> None:
    """Add a piece to the usage figures, just before it is first marked as filled."""
    space = t.names[block].space
    if space:
        t.usage[space].blocks += not stored_size(t, block)
        t.usage[space].granules += size


@compiled
def start_writing(t: Tables, rows: np.ndarray) -> None:
    for block in rows:
        t.blocks[block].writers += 1


@compiled
def stop_writing(t: Tables, rows: np.ndarray) -> None:
    """Take a writer off each block. The last frees the slots in which nothing was committed."""
    for block in rows:
        row = t.blocks[block]
        row.writers -= 1
        previous, extent = i64(0), i64(0 if row.writers else row.first)
        while extent:
            following = i64(t.extents[extent].next)
            if t.extents[extent].filled:
                previous = extent
            else:
                if previous:
                    t.extents[previous].next = following
                else:
                    row.first = following
                resize(t, i64(block), -size_of(t, extent))
                allocator.free(t, extent)
            extent = following


@compiled
def remove(t: Tables, policy: Policy, rows: np.ndarray, kind: int) -> int:
    """Make blocks unreachable, with what is being written to them. Returns how many had bytes.

    A pinned block's memory follows with its last pin. `kind` is that of the events.
    """
    count = 0
    for block in rows:
        row = t.blocks[block]
        # A row with no piece and no writer belongs to a pending lease, and holds nothing old.
        if t.names[block].space and (row.first or row.writers):
            count += stored_size(t, block) > 0
            event_ring.append(t.state[0], t.events, t.names[block], block, kind)
            if row.pins:
                unindex(t, block)
            else:
                drop(t, policy, block, False)
    return count


@compiled
def describe_stored(t: Tables, rows: np.ndarray, events: np.ndarray) -> int:
    """Fill in an event for each block that has a committed piece. Returns how many."""
    count = 0
    for block in rows:
        if t.names[block].space and stored_size(t, block):
            event_ring.describe(t.names[block], block, i64(event_ring.STORED), events[count])
            count += 1
    return count


@compiled
def survey(t: Tables, rows: np.ndarray, ends: np.ndarray, extents: np.ndarray) -> int:
    """List the committed pieces of blocks, and split the blocks into runs that look alike.

    `ends` gets (blocks so far, pieces a block) for each run. Returns the number of runs, or -1
    if `extents` is too short.
    """
    runs, listed, width = 0, 0, -1
    for i in range(len(rows)):
        first = listed
        extent = i64(t.blocks[rows[i]].first)
        while extent:
            if t.extents[extent].filled:
                if listed == len(extents):
                    return -1
                extents[listed] = extent
                listed += 1
            extent = i64(t.extents[extent].next)
        alike = listed - first == width
        for j in range(first, listed if alike else first):
            a, b = t.extents[extents[j]], t.extents[extents[j - width]]
            alike &= a.filled == b.filled and a.frame == b.frame and a.length == b.length
        runs += not alike
        width = listed - first
        ends[runs - 1, 0], ends[runs - 1, 1] = i + 1, width
    return runs
