"""The names of retained blocks. A block need not be there to be named."""

import mmap
import secrets

import numpy as np

from kvd.geometry.model import Space
from kvd.store.index import hash_table
from kvd.system.mapping import MADV_POPULATE_WRITE, advise
from kvd.system.native import compiled, i64

_PLACE = np.dtype([("hash", "i8"), ("count", "i8")])  # a count of 0: empty


class RetainedKeys:
    """Counts the retentions of each block, for at most `MAX_BLOCKS` blocks.

    It keeps only hashes. A wrong match retains a block in vain, and never mixes up bytes.
    """

    MAX_BLOCKS = 1 << 20

    def __init__(self) -> None:
        self._table = np.zeros(2 * self.MAX_BLOCKS, _PLACE)
        self._salt = secrets.randbits(64)  # so that no caller can crowd one part of the table
        self.blocks = 0

    def fault_in(self) -> None:
        """Give the table its memory, on any thread. The first few keys would touch all of it."""
        start = self._table.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
        advise(start, self._table.nbytes, MADV_POPULATE_WRITE)

    def hashes(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """A number for each packed key, by which this table tells blocks apart."""
        hashes = np.empty(len(keys), np.int64)
        seed = np.uint64(int.from_bytes(space.identity[:8], "little") ^ self._salt)
        _hash_all(seed, np.require(keys, requirements=["C", "W"]), hashes)
        return hashes

    def has(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """For each packed key, whether its block is retained."""
        found = np.zeros(len(keys), np.bool_)
        if self.blocks:
            _find_all(self._table, self.hashes(space, keys), found)
        return found

    def count(self, space: Space, keys: np.ndarray, change: int) -> int:
        """Give each block one more retention, or with -1 one less. Returns the gain in blocks."""
        gain = _count_all(self._table, self.hashes(space, keys), change)
        self.blocks += gain
        return gain


@compiled
def _hash_all(seed: np.uint64, keys: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(len(keys)):
        key = keys[i]
        hashes[i] = hash_table.hash_words(i64(key[4]), key[0] ^ seed, key[1], key[2], key[3])


@compiled
def _place_of(table: np.ndarray, hashed: int) -> int:
    """Where a hash stands, or the empty place where it would."""
    mask = len(table) - 1
    place = hashed & mask
    while table[place].count and table[place].hash != hashed:
        place = (place + 1) & mask
    return place


@compiled
def _find_all(table: np.ndarray, hashes: np.ndarray, found: np.ndarray) -> None:
    for i in range(len(hashes)):
        found[i] = table[_place_of(table, hashes[i])].count != 0


@compiled
def _count_all(table: np.ndarray, hashes: np.ndarray, change: int) -> int:
    gain = 0
    for hashed in hashes:
        place = _place_of(table, hashed)
        gain += table[place].count == 0
        table[place].hash = hashed
        table[place].count += change
        if not table[place].count:
            gain -= 1
            _close_gap(table, place)
    return gain


@compiled
def _close_gap(table: np.ndarray, gap: int) -> None:
    """Move back the entries that a search would no longer reach past a place that has emptied."""
    mask = len(table) - 1
    place = (gap + 1) & mask
    while table[place].count:
        if (place - table[place].hash) & mask >= (place - gap) & mask:
            table[gap].hash, table[gap].count = table[place].hash, table[place].count
            table[place].count, gap = 0, place
        place = (place + 1) & mask
