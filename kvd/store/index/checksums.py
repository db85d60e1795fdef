"""A checksum that ties a committed piece to its key and its place, so that damage shows at start.

A piece's layers and its seal cannot change in one store. In between, the seal leaves them out.
"""

import numpy as np

from kvd.store.index.tables import EXTENT, Tables
from kvd.system.native import compiled, fence

_Seal = EXTENT["seal"].type
_ANY_LAYERS = np.uint64(0)


@compiled
def fill(t: Tables, extent: int, word: np.uint64) -> None:
    """Commit the layers in `word`. The process may die after any of these stores."""
    slot, identity = t.extents[extent], _identity(t, extent)
    slot.seal = _seal(identity, _ANY_LAYERS)
    fence()
    slot.filled |= word
    fence()
    slot.seal = _seal(identity, slot.filled)


@compiled
def empty(t: Tables, extent: int) -> None:
    """From here on, no later process takes the slot for a piece."""
    slot = t.extents[extent]
    slot.filled = 0
    fence()
    slot.seal = 0


@compiled
def all_intact(t: Tables, extents: np.ndarray) -> bool:
    for extent in extents:
        slot, identity = t.extents[extent], _identity(t, extent)
        if slot.seal != _seal(identity, slot.filled) and slot.seal != _seal(identity, _ANY_LAYERS):
            return False
    return True


@compiled
def _identity(t: Tables, extent: int) -> np.uint64:
    slot = t.extents[extent]
    name = t.names[slot.block]
    mixed = np.uint64(0)
    for word in range(4):
        mixed = _mix(mixed, name.key[word])
    mixed = _mix(mixed, np.uint64(name.key_size) << np.uint64(32) | np.uint64(slot.start))
    return _mix(mixed, np.uint64(slot.frame) << np.uint64(16) | np.uint64(slot.length))


@compiled
def _seal(identity: np.uint64, filled: np.uint64) -> int:
    """Never 0."""
    return _Seal(_mix(identity, filled) >> np.uint64(32) | np.uint64(1))


@compiled
def _mix(mixed: np.uint64, word: np.uint64) -> np.uint64:
    mixed = (mixed ^ word) * np.uint64(0x9E3779B97F4A7C15)
    return mixed ^ mixed >> np.uint64(29)
