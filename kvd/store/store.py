"""The store as the rest of the daemon sees it: find blocks, hold them, see what they have."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import Piece, Shape, word_to_layers
from kvd.store import eviction
from kvd.store.index import blocks, hash_table
from kvd.store.index.catalog import Catalog
from kvd.store.index.recovery import recover
from kvd.store.index.tables import GRANULE, MAX_IDS, new_tables
from kvd.store.pool import Pool

_REMOVAL_ROWS = 8192  # between two breaths of the event loop


class Run(NamedTuple):
    """Keys `start` to `stop` of a request, whose blocks all have one shape."""

    start: int
    stop: int
    shape: Shape
    extents: np.ndarray  # [key, piece of the shape]


class Usage(NamedTuple):
    """In bytes. The four states add up to the capacity."""

    capacity: int
    free: int
    stored: int
    reserved: int
    quarantined: int


class Hold:
    """Pins blocks: none of their slots is reused until `release`. A row of 0 is no block."""

    def __init__(self, store: "Store", space: Space, rows: np.ndarray) -> None:
        self._store = store
        self.space = space
        self.rows = rows
        self._released = False
        store.catalog.keep(space, 1)

    def shorten(self, count: int) -> None:
        """Let go of all but the first `count` blocks."""
        tables, policy, rows = self._store.tables, self._store.policy, self.rows[count:]
        blocks.unpin(tables, policy, rows)
        eviction.release(tables, policy, rows, time.monotonic_ns())
        self.rows = self.rows[:count]

    def release(self) -> None:
        if not self._released:
            self._released = True
            self.shorten(0)
            self._store.catalog.keep(self.space, -1)

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Store:
    """Rows and runs are good until the next `await`, unless a `Hold` pins them.

    Raises ValueError if the pool's index is damaged.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.tables = new_tables(pool.marks, pool.names, pool.extents, pool.zones)
        self.policy = eviction.new_policy(len(pool.names))
        self.catalog = Catalog(pool, self.tables, self._evict)
        self.quarantined = 0  # bytes of reserved slots that a late write may still reach
        # Each is called with the space and the packed keys of a write that has been committed.
        self.on_commit: list[Callable[[Space, np.ndarray], None]] = []
        # And these with the keys of blocks that are about to be removed by name.
        self.on_remove: list[Callable[[Space, np.ndarray], None]] = []
        self._state = self.tables.state[0]
        self._state["capacity"] = self._state["lease_limit"] = pool.capacity // GRANULE
        self._state["zone_size"] = pool.zone_size // GRANULE
        self._spare_rows = 0
        if max(pool.marks[0].item()) > len(pool.names):
            raise ValueError("the index is longer than its tables")
        self.catalog.load()
        for number, space in self.catalog.spaces.items():
            eviction.prepare(self.policy, number, space)
        self.expect_rows(int(pool.marks[0]["extents"]) + 1)
        recover(self.tables, self.policy, self.catalog)

    def find(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """The row of each packed key, or 0."""
        rows = np.zeros(len(keys), np.int64)
        if number := self.catalog.find(space):
            self.catalog.touch(number)
            hash_table.find_all(self.tables, number, keys, rows)
        return rows

    def hold(self, space: Space, rows: np.ndarray) -> Hold:
        blocks.pin(self.tables, rows)
        return Hold(self, space, rows)

    def hold_or_create(self, space: Space, keys: np.ndarray) -> Hold:
        """Blocks that are not there get an empty row. If rows run out, the hold is shorter."""
        self.catalog.add(space)
        self.expect_rows(len(keys))
        rows = np.zeros(len(keys), np.int64)
        number = self.catalog.find(space)
        self.catalog.touch(number)
        eviction.prepare(self.policy, number, space)
        count = blocks.pin_or_create(self.tables, self.policy, number, keys, rows)
        return Hold(self, space, rows[:count])

    def survey(self, rows: np.ndarray) -> list[Run]:
        """What the blocks hold, committed."""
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

    def addresses(self, extents: np.ndarray) -> np.ndarray:
        starts = self.pool.extents["start"][extents].astype(np.int64)
        return starts * GRANULE + self.pool.address

    def expect(self, spaces: Iterable[Space], keys: np.ndarray, count: int) -> int:
        """Tell the eviction policy that a request found `count` keys. Returns `use`'s `growth`."""
        if count == len(keys):
            return 0
        space = max(spaces, key=lambda space: len(space.needed(len(keys))))
        return eviction.expect(self.tables, self.policy, self.catalog.find(space), keys, count)

    def use(self, rows: np.ndarray, kind: int, growth: int = eviction.UNKNOWN) -> None:
        """Tell the eviction policy about a request. `kind` is one of its constants."""
        eviction.use(self.tables, self.policy, rows, kind, growth, time.monotonic_ns())

    def expect_rows(self, count: int) -> None:
        """Make sure that both tables can grow by `count` rows."""
        self._spare_rows -= count
        if self._spare_rows > 0:
            return
        spare = []
        for table, limit, used in zip(
            (self.pool.names, self.pool.extents),
            ("block_limit", "extent_limit"),
            self.pool.marks[0].item(),
            strict=True,
        ):
            self._state[limit] = self.pool.grow(table, int(self._state[limit]), used + count + 4096)
            spare.append(int(self._state[limit]) - used - count)
        self._spare_rows = min(spare)

    async def remove(self, spaces: Iterable[Space], keys: np.ndarray) -> int:
        """Drop the blocks of these packed keys, even leased ones. Returns how many there were."""
        count = 0
        for space in spaces:
            for start in range(0, len(keys), _REMOVAL_ROWS):
                some = keys[start : start + _REMOVAL_ROWS]
                for listener in self.on_remove:
                    listener(space, some)
                count += blocks.remove(self.tables, self.policy, self.find(space, some))
                await asyncio.sleep(0)
        return count

    def removed(self, rows: np.ndarray) -> np.ndarray:
        """For each held row, whether it has lost its block since, or never had one."""
        return self.pool.names["space"][rows] == 0

    async def clear(self, model_name: str | None) -> int:
        """Drop a model's blocks, or all. Returns how many there were."""
        spaces = [s for s in self.catalog.spaces.values() if model_name in (None, s.model_name)]
        count, used = 0, int(self.pool.marks[0]["blocks"])
        for start in range(1, used, _REMOVAL_ROWS):
            marked = np.zeros(MAX_IDS, np.bool_)
            marked[[number for space in spaces if (number := self.catalog.find(space))]] = True
            numbers = self.pool.names["space"][start : min(start + _REMOVAL_ROWS, used)]
            rows = start + np.flatnonzero(marked[numbers])
            count += blocks.remove(self.tables, self.policy, rows)
            await asyncio.sleep(0)
        if model_name is None:
            eviction.unlearn(self.policy)
        return count

    def usage(self) -> Usage:
        capacity, free, stored, reserved = (
            int(self._state[name]) * GRANULE for name in ("capacity", "free", "stored", "reserved")
        )
        return Usage(capacity, free, stored, reserved - self.quarantined, self.quarantined)

    def stored(self) -> dict[Space, tuple[int, int]]:
        """The blocks and bytes of each space that has any."""
        counts = {s: self.tables.usage[n].item() for n, s in self.catalog.spaces.items()}
        return {s: (count, granules * GRANULE) for s, (count, granules) in counts.items() if count}

    @property
    def evictions(self) -> int:
        return int(self._state["evictions"])

    def _evict(self, rows: np.ndarray) -> None:
        self._state["evictions"] += blocks.remove(self.tables, self.policy, rows)

    def _piece(self, extent: int) -> Piece:
        filled, _, _, number, length, *_ = self.pool.extents[extent].item()
        frame = self.catalog.frames[number]
        return Piece(frame, word_to_layers(frame.region.layers, filled), length)
