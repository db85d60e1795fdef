"""The disk's index in memory: a row for each block, whichever drive it is on.

A row without a shape is a name alone. It stands for a block that is not written yet, or if it has
a drive for one that is away, and keeps that block's place in its chain.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

import numpy as np

from kvd.disk.events import Batch, Listener
from kvd.disk.format import PAGE, RECORD
from kvd.disk.shapes import NUMBERS, Shapes
from kvd.disk.volume import Volume
from kvd.geometry.model import Space
from kvd.store import EventKind, Ranking, RetainedKeys
from kvd.system.turns import STEP

DROP_STEP = STEP // 2  # rows that are dropped between two turns of the event loop
MAX_DRIVES = 255

_SCAN_STEP = 8 * STEP  # and of rows that are only looked at
_FIELDS = [("drive", "u1"), ("page", "u4"), ("slot", "u4"), ("written", "u4"), ("checksum", "u4")]
_TICK_MS = 200  # the unit of `written`: its 32 bits reach 13 years back and ahead


def groups(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, and the places that have it."""
    if len(values) and (values == values[0]).all():
        yield int(values[0]), np.arange(len(values))
    elif len(values):
        order = values.argsort(kind="stable")
        ordered = values[order]
        for places in np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1):
            yield int(values[places[0]]), places


def distinct(values: np.ndarray) -> np.ndarray:
    """As `np.unique`, which is ten times as slow on many integers."""
    ordered = np.sort(values)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def first_places(values: np.ndarray) -> np.ndarray:
    """For each value, whether no equal one stands before it."""
    if (values[1:] > values[:-1]).all():
        return np.ones(len(values), np.bool_)
    is_first = np.zeros(len(values), np.bool_)
    is_first[np.unique(values, return_index=True)[1]] = True
    return is_first


def now_ms() -> int:
    return int(time.time() * 1000)


class Blocks:
    """The rows. Every change reaches the drive's records, the usage figures and the listeners."""

    def __init__(
        self, rows: int, pages: int, shapes: Shapes, max_age: float | None, least_pages: int = 1
    ) -> None:
        self._least_pages = least_pages  # a record's part of the pages: records can run out too
        self.ranking = Ranking(rows, pages, PAGE, _FIELDS)
        self.shares = self.ranking.shares
        self.rows = self.ranking.rows
        self.shapes = shapes
        self.max_age = max_age
        self.retained = RetainedKeys()
        self.spaces: dict[int, Space] = {}
        self.volumes: dict[int, Volume] = {}  # those whose blocks can be read
        self.listeners: list[Listener] = []
        self.used_pages = np.zeros(MAX_DRIVES + 1, np.int64)
        self.counts: Counter[str] = Counter()  # of blocks: corrupt, evicted, expired, skipped
        self.orphaned = asyncio.Event()  # some block may have lost its prefix
        self.on_leaving: Callable[[np.ndarray], None] = lambda rows: None
        self.on_loading: Callable[[np.ndarray], None] = lambda rows: None  # a drive's copy
        self.on_evicted: Callable[[Space, np.ndarray], None] = lambda space, keys: None
        self._numbers: dict[Space, int] = {}
        self._unused = list(range(NUMBERS - 1, 0, -1))
        self._first_ms = now_ms() - (_TICK_MS << 31)

    def number_of(self, space: Space) -> int:
        """A space's number, or 0."""
        return self._numbers.get(space, 0)

    def find(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """The row of each key, or 0. It drops the blocks that prove to be too old."""
        rows = self.ranking.find(self.number_of(space), keys)
        if self.max_age and (expired := self.expired(rows)).any():
            self.counts["expired"] += self.drop(distinct(rows[expired]))
            rows[expired] = 0
        return rows

    def readable(self, rows: np.ndarray) -> np.ndarray:
        """The number of each row's shape, or 0 if its block cannot be read."""
        is_up = np.zeros(MAX_DRIVES + 1, np.bool_)
        is_up[[number for number, volume in self.volumes.items() if not volume.has_failed]] = True
        return self.rows["shape"][rows] * is_up[self.rows["drive"][rows]]

    def expired(self, rows: np.ndarray) -> np.ndarray:
        written = self.rows["written"][rows].astype(np.int64) * _TICK_MS + self._first_ms
        return (self.rows["shape"][rows] != 0) & self.is_too_old(written)

    def is_too_old(self, written_ms: np.ndarray) -> np.ndarray:
        return written_ms <= (now_ms() - self.max_age * 1000 if self.max_age else -np.inf)

    def admit(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """A row for each key that is not empty, a new one if need be, or 0 if none is left."""
        if not (number := self.number_of(space) or self._number(space)):
            return np.zeros(len(keys), np.int64)
        if self.max_age:
            self.find(space, keys)
        rows = self.ranking.admit(number, keys, 0)
        if self.retained.blocks:
            self.ranking.set_retained(rows, self.retained.has(space, keys))
        return rows

    def place(
        self, rows: np.ndarray, shape: int, volume: Volume, slots: np.ndarray, records: np.ndarray
    ) -> None:
        """Say where these blocks lie. The rows must differ. What they had is erased."""
        if len(had := rows[self.rows["shape"][rows] != 0]):
            self._vacate(had, self.rows.take(had), EventKind.EVICTED)
        written = np.minimum(records["written"], now_ms()).astype(np.int64) - self._first_ms
        self.rows["written"][rows] = np.maximum(written // _TICK_MS, 0)
        self.rows["shape"][rows], self.rows["drive"][rows] = shape, volume.number
        self.rows["page"][rows], self.rows["slot"][rows] = records["page"], slots
        self.rows["checksum"][rows] = records["checksum"]
        self.shapes.blocks[shape] += len(rows)
        self.used_pages[volume.number] += len(rows) * self.shapes.pages[shape]
        if self.listeners:
            self._tell([self._batch(shape, EventKind.STORED, records["key"].copy(), rows)])

    def new_records(
        self, rows: np.ndarray, shape: int, pages: np.ndarray, checksums: np.ndarray
    ) -> np.ndarray:
        """The records of blocks that have just been written."""
        records, ranking = np.zeros(len(rows), RECORD), self.ranking
        records["key"], records["parent"] = ranking.keys(rows), ranking.keys(ranking.parents(rows))
        records["shape"], records["written"] = self.shapes.entries[shape].digest, now_ms()
        records["page"], records["checksum"] = pages, checksums
        return records

    def drop(self, rows: np.ndarray, kind: EventKind = EventKind.EVICTED) -> int:
        """Free these rows, which must differ. Returns how many had a block."""
        if not len(rows := rows[self.rows["space"][rows] != 0]):
            return 0
        self.on_leaving(rows)
        former = self.rows.take(rows)  # far faster than indexing, for records
        if self.ranking.drop(rows, kind == EventKind.EVICTED):
            self.orphaned.set()
        return self._vacate(rows, former, kind)

    def charges(self) -> np.ndarray:
        """By shape, the pages that a block counts against its share. It updates the accounts."""
        if not self.shares.is_shared:
            return self.shapes.pages
        charges = np.maximum(self.shapes.pages, self._least_pages)
        self.ranking.set_used(self.shapes.totals(charges))
        return charges

    def evict(self, tenant: str, wanted: int, pages: int) -> int:
        """Drop some of so many pages, for a tenant with `wanted` to write. Returns how many."""
        charges = self.charges()
        rows, former, orphaned = self.ranking.evict(tenant, wanted, charges, pages)
        if orphaned:
            self.orphaned.set()
        self.counts["evicted"] += self._vacate(rows, former, EventKind.EVICTED)
        return int(charges[former["shape"]].sum()) or len(rows)  # names alone have no pages

    async def lose(self, volume: Volume) -> None:
        """Keep only the names of a failed drive's blocks, so that their children can stay."""
        del self.volumes[volume.number]
        async for rows in self.scan(lambda r: (r["drive"] == volume.number) & (r["shape"] != 0)):
            former = self.rows.take(rows)
            self.rows["shape"][rows] = 0
            self._vacate(rows, former, EventKind.EVICTED)

    async def scan(self, test: Callable[[np.ndarray], np.ndarray]) -> AsyncIterator[np.ndarray]:
        """The rows that pass a test, a few at a time. The event loop gets its turns in between."""
        start, step = 0, STEP
        while start < (used := self.ranking.used_rows):
            part = self.rows[start : min(start + step, used)]
            rows = start + np.flatnonzero(test(part) & (part["space"] != 0))
            # The rest are tested again, since any row may change between two turns.
            start = int(rows[DROP_STEP]) if len(rows) > DROP_STEP else start + len(part)
            step = STEP if len(rows) >= DROP_STEP else _SCAN_STEP
            if len(rows):
                yield rows[:DROP_STEP]
            await asyncio.sleep(0)

    def blocks_in(self, rows: np.ndarray) -> list[Batch]:
        """A STORED event for each of these rows that has a block, until its leaving is told."""
        return [
            self._batch(shape, EventKind.STORED, self.ranking.keys(rows[places]), rows[places])
            for shape, places in groups(self.rows["shape"][rows])
            if shape
        ]

    def stored(self) -> dict[Space, tuple[int, int]]:
        """The blocks and bytes of each space that has any."""
        usage: dict[Space, tuple[int, int]] = {}
        for number, entry in self.shapes.entries.items():
            if count := int(self.shapes.blocks[number]):
                space, size = entry.shape[0].frame.space, int(self.shapes.pages[number]) * PAGE
                blocks, total = usage.get(space, (0, 0))
                usage[space] = blocks + count, total + count * size
        return usage

    def _number(self, space: Space) -> int:
        if not self._unused:
            used = np.zeros(NUMBERS, np.bool_)
            used[self.rows["space"][: self.ranking.used_rows]] = True
            self._unused = [number for number in self.spaces if not used[number]]
            for number in self._unused:
                del self._numbers[self.spaces.pop(number)]
        if not self._unused:
            return 0
        self._numbers[space] = number = self._unused.pop()
        self.spaces[number] = space
        self.ranking.prepare(number, space)
        return number

    def _vacate(self, rows: np.ndarray, former: np.ndarray, kind: EventKind) -> int:
        """Account for the blocks that these rows had. Returns how many there were."""
        placed = former["shape"] != 0
        rows, former = rows[placed], former.compress(placed)
        for drive, places in groups(former["drive"]):
            widths = self.shapes.pages[former["shape"][places]]
            self.used_pages[drive] -= widths.sum()
            if volume := self.volumes.get(drive):
                volume.erase(former["slot"][places], former["page"][places], widths)
        batches = []
        for shape, places in groups(former["shape"]):
            self.shapes.blocks[shape] -= len(places)
            keys = np.column_stack([former["key"][places], former["key_size"][places]])
            if kind == EventKind.EVICTED:
                self.on_evicted(self.shapes.entries[shape].shape[0].frame.space, keys)
            if self.listeners:
                batches.append(self._batch(shape, kind, keys, rows[places]))
        self._tell(batches)
        return len(rows)

    def _batch(self, number: int, kind: EventKind, keys: np.ndarray, rows: np.ndarray) -> Batch:
        shape = self.shapes.entries[number].shape
        space, kinds = shape[0].frame.space, np.full(len(rows), kind, np.uint32)
        return Batch(space, shape, kinds, keys, rows, partial(self._whole, space, keys, rows))

    def _whole(self, space: Space, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        same = (self.ranking.keys(rows) == keys).all(axis=1)
        same &= self.rows["space"][rows] == self.number_of(space)
        return same & self.shapes.whole[self.readable(rows)]

    def _tell(self, batches: list[Batch]) -> None:
        if batches:
            for listener in self.listeners:
                listener.tell(batches)
