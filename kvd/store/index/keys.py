"""Keys, in the fixed width that the index holds."""

import hashlib
from collections.abc import Sequence

import numpy as np

from kvd.geometry import limits
from kvd.geometry.request import check_key_sizes
from kvd.system.native import compiled

_WIDTH = 32


def pack_keys(keys: Sequence[bytes]) -> np.ndarray:
    """Pack keys as uint64 [key, 5]: 32 bytes, then the size. A longer key becomes its SHA-256."""
    limits.at_most(len(keys), limits.MAX_KEYS, "keys")
    keys = keys[:]  # a protobuf field makes its items anew at every pass
    sizes = set(map(len, keys))
    check_key_sizes(sizes)
    packed = np.empty((len(keys), 5), np.uint64)
    packed[:, 4] = _WIDTH if sizes == {_WIDTH} else list(map(len, keys))
    if sizes != {_WIDTH}:
        keys = [
            hashlib.sha256(key).digest() if len(key) > _WIDTH else key.ljust(_WIDTH, b"\0")
            for key in keys
        ]
    packed[:, :4] = np.frombuffer(b"".join(keys), "<u8").reshape(-1, 4)
    return packed


def keys_in(names: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The packed keys in these rows of a table. A row without a block gives an empty key."""
    keys = np.zeros((len(rows), 5), np.uint64)
    _gather(names, np.ascontiguousarray(rows, np.int64), keys)
    return keys


@compiled
def _gather(names: np.ndarray, rows: np.ndarray, keys: np.ndarray) -> None:
    for i in range(len(rows)):
        name = names[rows[i]]
        if name.space:
            for word in range(4):
                keys[i, word] = name.key[word]
            keys[i, 4] = name.key_size


def first_occurrences(keys: np.ndarray) -> np.ndarray | None:
    """Where each key first stands, or None if all differ. Two copies must not share a slot."""
    words = np.sort(keys[:, 0] ^ keys[:, 3] * np.uint64(3))
    if not (words[1:] == words[:-1]).any():
        return None
    first = np.unique(keys.view("V40").ravel(), return_index=True)[1]
    return np.sort(first) if len(first) < len(keys) else None
