"""Checksums that tie a committed piece to its key and its place, so that damage is seen at start.

A piece's layers and its seal cannot change in one store, so it has two seals, and either will do.
"""

import numpy as np

from kvd.native import compiled, fence
from kvd.store.tables import Tables


@compiled
def fill(t: Tables, extent: int, word: np.uint64) -> None:
    """Commit the layers in `word`. The process may die after any of these stores."""
    slot = t.extents[extent]
    filled = slot.filled | word
    seal = _seal_of(t, extent, filled)
    slot.next_seal = seal
    fence()
    slot.filled = filled
    fence()
    slot.seal = seal


@compiled
def empty(t: Tables, extent: int) -> None:
    """From here on, no later process takes the slot for a piece."""
    slot = t.extents[extent]
    slot.filled = 0
    fence()
    slot.seal = slot.next_seal = 0


@compiled
def all_intact(t: Tables, extents: np.ndarray) -> bool:
    """Also finishes a `fill` that was cut short, since the next one overwrites `next_seal`."""
    for extent in extents:
        slot = t.extents[extent]
        seal = _seal_of(t, extent, slot.filled)
        if seal != slot.seal and seal != slot.next_seal:
            return False
        slot.seal = seal
        fence()
        slot.next_seal = seal
    return True


@compiled
def _seal_of(t: Tables, extent: int, filled: np.uint64) -> np.uint32:
    """Never 0. It is part of the pool's format."""
    slot = t.extents[extent]
    name = t.names[slot.block]
    mixed = np.uint64(0)
    for word in (
        name.key[0],
        name.key[1],
        name.key[2],
        name.key[3],
        np.uint64(name.key_size),
        np.uint64(slot.start),
        np.uint64(slot.frame),
        np.uint64(slot.length),
        filled,
    ):
        mixed = (mixed ^ word) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return np.uint32(mixed >> np.uint64(32) | np.uint64(1))
