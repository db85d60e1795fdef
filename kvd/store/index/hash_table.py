"""Finds a block's row by its space and key.

This is linear hashing: the table grows by one bucket at a time, so it never pauses to rehash.
"""

import numpy as np

from kvd.store.index.tables import Tables
from kvd.system.native import compiled, fence, i64


@compiled
def find(t: Tables, space: int, key: np.ndarray) -> int:
    block = i64(t.buckets[_bucket_for(t, space, key)])
    while block:
        name = t.names[block]
        if (
            name.key[0] == key[0]
            and name.key[1] == key[1]
            and name.key[2] == key[2]
            and name.key[3] == key[3]
            and name.key_size == key[4]
            and name.space == space
        ):
            break
        block = i64(t.blocks[block].chain)
    return block


@compiled
def find_all(t: Tables, space: int, keys: np.ndarray, rows: np.ndarray) -> None:
    for i in range(len(keys)):
        rows[i] = find(t, space, keys[i])


@compiled
def create(t: Tables, space: int, key: np.ndarray) -> int:
    """A row for a new block, or 0 if the table is full."""
    state, marks = t.state[0], t.marks[0]
    block = state.unused_block
    if block:
        state.unused_block = t.blocks[block].chain
    elif marks.blocks < state.block_limit:
        block = i64(marks.blocks)
        marks.blocks = block + 1
    else:
        return 0
    name = t.names[block]
    for word in range(4):
        name.key[word] = key[word]
    name.key_size, name.space = key[4], space
    insert(t, block)
    return block


@compiled
def insert(t: Tables, block: int) -> None:
    push(t, block)
    state = t.state[0]
    state.names += 1
    if state.names > state.buckets:
        # The new bucket takes its share from the one that its hashes fell into so far.
        source = _bucket(t, state.buckets)
        state.buckets += 1
        moved = i64(t.buckets[source])
        t.buckets[source] = 0
        while moved:
            following = i64(t.blocks[moved].chain)
            push(t, moved)
            moved = following


@compiled
def erase(t: Tables, block: int) -> None:
    """Make a block unreachable, in this process and the next. Its row stays taken."""
    if not t.names[block].space:
        return
    bucket = _bucket_of(t, block)
    previous = i64(t.buckets[bucket])
    if previous == block:
        t.buckets[bucket] = t.blocks[block].chain
    else:
        while t.blocks[previous].chain != block:
            previous = i64(t.blocks[previous].chain)
        t.blocks[previous].chain = t.blocks[block].chain
    t.names[block].space = 0
    fence()
    t.state[0].names -= 1


@compiled
def recycle(t: Tables, block: int) -> None:
    t.blocks[block].chain = t.state[0].unused_block
    t.state[0].unused_block = block


@compiled
def hash_of(t: Tables, block: int) -> int:
    name = t.names[block]
    return hash_words(i64(name.space), name.key[0], name.key[1], name.key[2], name.key[3])


@compiled
def push(t: Tables, block: int) -> None:
    """Put a block in its bucket, without counting it."""
    bucket = _bucket_of(t, block)
    t.blocks[block].chain = t.buckets[bucket]
    t.buckets[bucket] = block


@compiled
def _bucket_of(t: Tables, block: int) -> int:
    return _bucket_for(t, i64(t.names[block].space), t.names[block].key)


@compiled
def _bucket_for(t: Tables, space: int, key: np.ndarray) -> int:
    """Without the salt, a caller could fill one bucket, and each search would walk all of it."""
    first = key[0] ^ np.uint64(t.state[0].salt)
    return _bucket(t, hash_words(space, first, key[1], key[2], key[3]))


@compiled
def _bucket(t: Tables, hashed: int) -> int:
    count = t.state[0].buckets
    mask = count
    for shift in (1, 2, 4, 8, 16, 32):
        mask |= mask >> shift
    bucket = hashed & mask
    return bucket if bucket < count else bucket & (mask >> 1)


@compiled
def hash_words(space: int, a: np.uint64, b: np.uint64, c: np.uint64, d: np.uint64) -> int:
    # Keys need not be hashes: b"1", b"2" and so on must spread too.
    mixed = np.uint64(space) << np.uint64(40)
    for word in (a, b, c, d, a):
        mixed = (mixed ^ word) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return i64(mixed >> np.uint64(1))
