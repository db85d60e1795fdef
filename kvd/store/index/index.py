"""The index of one pool, put together: its tables, its catalog and its eviction policy."""

import secrets
from typing import NamedTuple

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import Piece, Shape, word_to_layers
from kvd.store import eviction
from kvd.store.index import blocks, event_ring, hash_table, moves, recency
from kvd.store.index.catalog import Catalog
from kvd.store.index.recovery import recover
from kvd.store.index.retained import RetainedKeys
from kvd.store.index.tables import GRANULE, new_tables
from kvd.store.pool import Pool
from kvd.store.shares import Shares
from kvd.system.prefault import Prefault


class Run(NamedTuple):
    """Keys `start` to `stop` of a request, whose blocks all have one shape."""

    start: int
    stop: int
    shape: Shape
    extents: np.ndarray  # [key, piece of the shape]


class Index:
    """Recovers what the pool holds, and finds blocks in it. Raises ValueError if it is damaged."""

    def __init__(self, pool: Pool) -> None:
        self._pool, memory = pool, pool._index_memory
        self.tables = new_tables(memory.marks, memory.names, memory.extents, pool.zones)
        self.policy = eviction.new_policy(len(memory.names))
        self.retained = RetainedKeys()
        self.quarantined = 0  # bytes of reserved slots that a late write may still reach
        self.state = self.tables.state[0]
        self.state["capacity"] = self.state["lease_limit"] = pool.capacity // GRANULE
        self.state["zone_size"] = pool.zone_size // GRANULE
        self.state["address"], self.state["salt"] = pool.address, secrets.randbits(63)
        self.shares = Shares(self.tables, self.policy, GRANULE)
        self.catalog = Catalog(memory, self.tables, self._evict, self.shares.equal_part)
        self._spare_rows = 0
        if max(memory.marks[0].item()) > len(memory.names):
            raise ValueError("the index is longer than its tables")
        self.catalog.load()
        for number, space in self.catalog.spaces.items():
            self.shares.prepare(number, space)
        moves.finish_interrupted(self.tables, memory.move, memory.slots)
        self._header, self._clock = memory.header, int(memory.header["clock"][0])
        recover(self.tables, self.policy, self.catalog, self.expect_rows)
        for number, space in self.catalog.spaces.items():
            self.shares.account(space.tenant)["used"] += self.tables.usage["granules"][number]
        rows, tables, policy = len(memory.names), self.tables, self.policy
        growing = tables.blocks, tables.buckets, policy.rows[:rows], policy.ghosts
        self._prefault = Prefault(rows, growing)
        self._prefault.reach(self.used_rows)

    @property
    def used_rows(self) -> int:
        """Every block's row is below this."""
        return int(self.tables.marks[0]["blocks"])

    def find(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """The row of each packed key, or 0."""
        rows = np.zeros(len(keys), np.int64)
        if number := self.catalog.find(space):
            self.catalog.touch(number)
            hash_table.find_all(self.tables, number, keys, rows)
        return rows

    def pin_or_create(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """Pin a row for each key, an empty one if need be. If rows run out, it returns fewer."""
        self.catalog.add(space)
        self.expect_rows(len(keys))
        rows = np.zeros(len(keys), np.int64)
        number = self.catalog.find(space)
        self.catalog.touch(number)
        self.shares.prepare(number, space)
        rows = rows[: blocks.pin_or_create(self.tables, self.policy, number, keys, rows)]
        self._prefault.reach(self.used_rows)
        if self.retained.blocks:
            self.mark_retained(space, keys[: len(rows)], rows)
        return rows

    def note_use(self, rows: np.ndarray) -> None:
        """Note in the pool's file that a request touched these blocks, in this order."""
        recency.note(self.tables, self.policy, self._header, self._clock, rows)

    def mark_retained(self, space: Space, keys: np.ndarray, rows: np.ndarray) -> None:
        """Make the rows of these keys agree with `retained`."""
        blocks.set_retained(self.tables, self.policy, rows, self.retained.has(space, keys))

    def survey(self, rows: np.ndarray) -> list[Run]:
        """The committed pieces of these blocks, in runs that look alike."""
        ends = np.empty((len(rows), 2), np.int64)
        extents = np.empty(8 * len(rows), np.int64)
        while (count := blocks.survey(self.tables, rows, ends, extents)) < 0:
            extents = np.empty(4 * len(extents), np.int64)
        runs, start, listed = [], 0, 0
        for stop, width in ends[:count].tolist():
            own = extents[listed : listed + (stop - start) * width].reshape(stop - start, width)
            runs.append(Run(start, stop, tuple(map(self._piece, own[0].tolist())), own))
            start, listed = stop, listed + own.size
        return runs

    def expect_rows(self, count: int) -> None:
        """Make sure that both tables can grow by `count` rows."""
        self._spare_rows -= count
        if self._spare_rows > 0:
            return
        tables, state, spare = self.tables, self.state, []
        for table, limit, used in zip(
            (tables.names, tables.extents),
            ("block_limit", "extent_limit"),
            tables.marks[0].item(),
            strict=True,
        ):
            state[limit] = self._pool._grow(table, int(state[limit]), used + count + 4096)
            spare.append(int(state[limit]) - used - count)
        self._spare_rows = min(spare)

    def _evict(self, rows: np.ndarray) -> None:
        self.state["evictions"] += blocks.remove(self.tables, self.policy, rows, event_ring.EVICTED)

    def _piece(self, extent: int) -> Piece:
        filled, _, _, number, length, *_ = self.tables.extents[extent].item()
        frame = self.catalog.frames[number]
        return Piece(frame, word_to_layers(frame.region.layers, filled), length)
