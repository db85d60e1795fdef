"""Remembers evicted blocks, in four bytes each. A wrong match costs hits, never wrong bytes."""

import numpy as np

from kvd.store.eviction.classes import FEW_USES, TRAITS
from kvd.store.eviction.policy import GHOST_WAYS
from kvd.system.native import compiled, i64

# A ghost is 15 bits of its name's hash, its history (7 bits) and its epoch (10).
_HASH_SHIFT, _HISTORY_SHIFT = 17, 10
_EPOCH_MASK = (1 << _HISTORY_SHIFT) - 1
# A history is a few uses and a trait, or from here on, many uses.
_MANY = FEW_USES * TRAITS


@compiled
def fault_in(state: np.record, ghosts: np.ndarray, block: int) -> None:
    """Touch the table as the pool fills, or the first evictions would touch all of it at once."""
    if not state.ghost_buckets:
        ghosts[i64(block * state.ghosts_per_block) // GHOST_WAYS, 0] = 0


@compiled
def fit(state: np.record, ghosts: np.ndarray, blocks: int) -> None:
    """Size the table to the number of blocks in the pool. A change of size loses the ghosts."""
    # In a small pool, reuse comes after more fills of the pool, and ghosts cost nothing.
    count = max(i64(blocks * state.ghosts_per_block), min(32 * blocks, 1 << 15))
    buckets = min(count // GHOST_WAYS + 1, len(ghosts))
    if not state.ghost_buckets // 4 <= buckets <= state.ghost_buckets * 3 // 2:
        state.ghost_buckets = buckets


@compiled
def add(state: np.record, ghosts: np.ndarray, hashed: int, uses: int, trait: int, age: int) -> None:
    """Remember an evicted block, in place of the oldest ghost of its bucket."""
    bucket, way, oldest = _bucket(state, hashed), 0, -1
    for i in range(GHOST_WAYS):
        ghost = i64(ghosts[bucket, i])
        other = (state.epoch - ghost) & _EPOCH_MASK if ghost else _EPOCH_MASK + 1
        if other > oldest:
            way, oldest = i, other
    history = _MANY + uses - FEW_USES if uses > FEW_USES else (uses - 1) * TRAITS + trait
    ghosts[bucket, way] = (
        _mark(hashed) << _HASH_SHIFT | history << _HISTORY_SHIFT | (state.epoch - age) & _EPOCH_MASK
    )


@compiled
def find(state: np.record, ghosts: np.ndarray, hashed: int, take: bool) -> tuple[int, int, int]:
    """The uses, trait and age of a block's ghost. Without one, the uses are 0."""
    bucket = _bucket(state, hashed)
    for i in range(GHOST_WAYS):
        ghost = i64(ghosts[bucket, i])
        if ghost and ghost >> _HASH_SHIFT == _mark(hashed):
            if take:
                ghosts[bucket, i] = 0
            history, age = ghost >> _HISTORY_SHIFT & 127, (state.epoch - ghost) & _EPOCH_MASK
            if history >= _MANY:
                return history - _MANY + FEW_USES, 0, age
            return history // TRAITS + 1, history % TRAITS, age
    return 0, 0, 0


@compiled
def _bucket(state: np.record, hashed: int) -> int:
    return (hashed & 0x7FFFFFFF) * state.ghost_buckets >> 31


@compiled
def _mark(hashed: int) -> int:
    return hashed >> 48
