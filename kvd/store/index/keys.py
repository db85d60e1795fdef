"""Keys, in the fixed width that the index holds."""

import hashlib
import secrets
from collections.abc import Sequence

import numpy as np

from kvd.geometry import limits
from kvd.geometry.request import check_key_sizes
from kvd.store.index.hash_table import hash_words
from kvd.system import turns
from kvd.system.native import compiled, i64

_WIDTH = 32
_HASHES_A_STEP = 512
_FEW_KEYS = 256  # up to here, a set of their first words is the quicker test
_SALT = secrets.randbits(63)  # so that no caller can crowd one part of a table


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


def pack_keys_at(data: np.ndarray, places: np.ndarray) -> turns.Steps[np.ndarray]:
    """As `pack_keys`, for the keys that lie in these bytes at `places`: [key, (start, stop)]."""
    packed = np.empty((len(places), 5), np.uint64)
    for span in turns.spans(0, len(places)):
        some, own = places[span], packed[span]
        least, most = _pack(data, some, own)
        check_key_sizes({least, most})
        if most > _WIDTH:
            for first in range(0, len(some), _HASHES_A_STEP):
                part, view = slice(first, first + _HASHES_A_STEP), data.data
                own[part] = pack_keys([bytes(view[a:b]) for a, b in some[part].tolist()])
                yield
        yield
    return packed


@compiled
def _pack(data: np.ndarray, places: np.ndarray, packed: np.ndarray) -> tuple[int, int]:
    """Pack the keys that need no hash. Returns the least size of all, and the greatest."""
    least, most = i64(len(data)), i64(0)
    for i in range(len(places)):
        key = data[places[i, 0] : places[i, 1]]
        least, most = min(least, len(key)), max(most, len(key))
        packed[i, 4] = len(key)
        for word in range(4):
            # With a constant size, the compiler makes one load of it.
            packed[i, word] = (
                _word(key, word, _WIDTH) if len(key) == _WIDTH else _word(key, word, len(key))
            )
    return least, most


@compiled
def _word(key: np.ndarray, number: int, size: int) -> np.uint64:
    word = np.uint64(0)
    for byte in range(8):
        if 8 * number + byte < size:
            word |= np.uint64(key[8 * number + byte]) << np.uint64(8 * byte)
    return word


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
    if len(keys) <= _FEW_KEYS and len(set(keys[:, 0].tolist())) == len(keys):
        return None
    first = np.flatnonzero(turns.at_once(earlier_places(keys)) < 0)
    return first if len(first) < len(keys) else None


def earlier_places(keys: np.ndarray) -> turns.Steps[np.ndarray]:
    """For each packed key, the last place before its own where it stands too, or -1."""
    keys = np.require(keys, requirements=["C", "W"])
    table, earlier = np.zeros(2 << len(keys).bit_length(), np.int32), np.empty(len(keys), np.int32)
    for span in turns.spans(0, len(keys)):
        _enter(keys[: span.stop], span.start, np.uint64(_SALT), table, earlier)
        yield
    return earlier


@compiled
def _enter(
    keys: np.ndarray, start: int, salt: np.uint64, table: np.ndarray, earlier: np.ndarray
) -> None:
    """Enter the keys from `start` on in a hash table, which has each key's last place plus one."""
    mask = len(table) - 1
    for i in range(start, len(keys)):
        key = keys[i]
        entry = hash_words(i64(key[4]), key[0] ^ salt, key[1], key[2], key[3]) & mask
        while table[entry] and not _same(key, keys[table[entry] - 1]):
            entry = entry + 1 & mask
        earlier[i], table[entry] = table[entry] - 1, i + 1


@compiled
def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a[0] == b[0] and a[1] == b[1] and a[2] == b[2] and a[3] == b[3] and a[4] == b[4]
