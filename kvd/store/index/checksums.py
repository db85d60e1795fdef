"""A checksum that ties a committed piece to its key and its place, so that damage shows at start.

A piece's layers and its checksum cannot change in one store. In between, the checksum leaves the
layers out.
"""

import numpy as np

from kvd.store.index.tables import EXTENT, Tables
from kvd.system.native import compiled, fence, i64

_Checksum = EXTENT["checksum"].type
_ANY_LAYERS = np.uint64(0)


@compiled
def fill(t: Tables, extent: int, word: np.uint64) -> None:
    """Commit the layers in `word`. The process may die after any of these stores."""
    slot = t.extents[extent]
    identity = _identity(t, extent, i64(slot.start))
    slot.checksum = _checksum(identity, _ANY_LAYERS)
    fence()
    slot.filled |= word
    fence()
    slot.checksum = _checksum(identity, slot.filled)


@compiled
def empty(t: Tables, extent: int) -> None:
    """Mark a slot as empty: from here on, no later process takes the slot for a piece."""
    slot = t.extents[extent]
    slot.filled = 0
    fence()
    slot.checksum = 0


@compiled
def is_intact(t: Tables, extent: int) -> bool:
    """Whether a piece has the right checksum."""
    slot = t.extents[extent]
    identity = _identity(t, extent, i64(slot.start))
    exact = slot.checksum == _checksum(identity, slot.filled)
    return exact or slot.checksum == _checksum(identity, _ANY_LAYERS)


@compiled
def if_moved(t: Tables, extent: int, start: int) -> int:
    """The checksum that a piece would have at another start."""
    return _checksum(_identity(t, extent, start), t.extents[extent].filled)


@compiled
def _identity(t: Tables, extent: int, start: int) -> np.uint64:
    """A hash of a piece's key, start, frame and length."""
    slot = t.extents[extent]
    name = t.names[slot.block]
    mixed = np.uint64(0)
    for word in range(4):
        mixed = _mix(mixed, name.key[word])
    mixed = _mix(mixed, np.uint64(name.key_size) << np.uint64(32) | np.uint64(start))
    return _mix(mixed, np.uint64(slot.frame) << np.uint64(16) | np.uint64(slot.length))


@compiled
def _checksum(identity: np.uint64, filled: np.uint64) -> int:
    """The checksum of a piece with these layers. It is never 0."""
    return _Checksum(_mix(identity, filled) >> np.uint64(32) | np.uint64(1))


@compiled
def _mix(mixed: np.uint64, word: np.uint64) -> np.uint64:
    mixed = (mixed ^ word) * np.uint64(0x9E3779B97F4A7C15)
    return mixed ^ mixed >> np.uint64(29)
