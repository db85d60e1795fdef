"""Follows the pool: which of its blocks are to be written, and how requests use them.

Nothing in the pool is pinned. A write counts only if no event says that its block left meanwhile.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from kvd.disk.blocks import Blocks, distinct, first_places, groups
from kvd.geometry.model import Space
from kvd.geometry.piece import Shape, cover, is_whole
from kvd.geometry.shard import Want
from kvd.store import Batch, EventKind, EventsLost, Store, Use
from kvd.system import turns
from kvd.system.turns import STEP

# A row's `pins`. An idle row without a shape is queued again by its next use.
IDLE, KEPT, WAITING, WRITING, UNFINISHED = range(5)  # KEPT is written, and pinned for a flush

_GATHER_SECONDS = 0.002  # so that a put's many events are read together
_UNFINISHED_SECONDS = 5.0  # after which the rest of a block is taken to be on other nodes
_TAKE_BYTES = 32 << 20
_PRUNED_ROWS, _ENTRY_ROWS = 8 * STEP, 256  # in a step; an entry takes as long as so many more


@dataclass(eq=False)
class _Entry:
    """Rows that were WAITING when they were queued."""

    space: Space
    rows: np.ndarray
    partial: bool  # whether to write a block that is not whole

    @property
    def size(self) -> int:
        return len(self.rows) * self.space.bytes_of(self.space.whole)


@dataclass
class _Line:
    """What one tenant has waiting."""

    queue: deque[_Entry] = field(default_factory=deque)
    late: deque[_Entry] = field(default_factory=deque)  # they wait until nothing newer does
    size: int = 0  # of both, in bytes and at most
    is_behind: bool = False  # the pool has evicted blocks that were to be written

    def shorten(self, entry: _Entry, rows: np.ndarray) -> None:
        """Leave an entry only these of its rows."""
        self.size -= entry.size
        entry.rows = rows
        self.size += entry.size


@dataclass(eq=False)
class Flight:
    """Blocks of one shape that are WRITING. One that leaves the pool or the index gets row 0."""

    shape: Shape
    rows: np.ndarray
    addresses: np.ndarray  # [block, piece]


class Backlog:
    """The queue of write-behind. It takes blocks while `is_open()`, and calls `changed`."""

    def __init__(
        self, store: Store, blocks: Blocks, is_open: Callable[[], bool], changed: Callable[[], None]
    ) -> None:
        self._store, self._blocks, self._is_open, self._changed = store, blocks, is_open, changed
        self._pins = blocks.rows["pins"]
        self._lines: dict[str, _Line] = defaultdict(_Line)  # by tenant, in the order of their turns
        self._prune_at: float = store.pool.capacity
        self.flights: set[Flight] = set()
        self._length = 0  # the rows that are WAITING or WRITING
        self._uses: list[tuple[Space, np.ndarray, Use | None]] = []
        self._used = 0  # keys in those
        self._growth = 0
        self._told: list[Callable[[np.ndarray, np.ndarray], None]] = []
        self.keeping: list[np.ndarray] = []  # for some flushes, whether each row is to be KEPT
        self._was_written = np.zeros(store.max_rows, np.bool_)  # by the pool's row; it is no longer
        self._timer: asyncio.Handle | None = None
        self._is_due = False  # the timer is for the next turn
        self._listener = store.listen(self._wake)
        self.has_lost_events = False
        store.tap, blocks.on_leaving = self._note_use, self._note_leaving
        blocks.on_evicted, blocks.on_loading = self._note_evicted, self._cancel
        store.wait_for_disk()

    def close(self) -> None:
        self._store.tap = None
        self._listener.close()
        if self._timer:
            self._timer.cancel()

    def __len__(self) -> int:
        return self._length

    @property
    def has_queue(self) -> bool:
        return any(line.queue or line.late for line in self._lines.values())

    @property
    def size(self) -> int:
        """The bytes that wait, at most."""
        return sum(line.size for line in self._lines.values())

    def size_of(self, tenant: str) -> int:
        return self._lines[tenant].size

    @contextmanager
    def telling(self, note: Callable[[np.ndarray, np.ndarray], None]) -> Iterator[None]:
        """Call `note` with the pool's rows that lose their blocks, and the events' kinds."""
        self._told.append(note)
        try:
            yield
        finally:
            self._told.remove(note)

    def catch_up(self) -> None:
        """Take in all that has happened in the pool."""
        if self._timer:
            self._timer.cancel()
        uses, self._uses, self._timer = self._uses, [], None
        self._used, self._is_due = 0, False
        for use in uses:
            self._use(*use)
        while self._listener.unread:
            try:
                for batch in self._listener.read():
                    self._follow(batch)
            except EventsLost:
                for flight in self.flights:
                    self._cancel(flight.rows.copy())
                self.has_lost_events = True
        if self.has_lost_events:
            self._changed()

    async def rescan(self) -> None:
        """Queue every block of the pool that the disk lacks."""
        self.has_lost_events = False
        for start in range(0, self._store.used_rows, STEP):
            self.catch_up()
            for batch in self._store.blocks_in(np.arange(start, self._store.used_rows)[:STEP]):
                self.add(batch.space, batch.keys)
                await asyncio.sleep(0)
            await asyncio.sleep(0)

    def add(self, space: Space, keys: np.ndarray, partial: bool = False) -> None:
        """Queue those of these blocks of the pool that the disk lacks."""
        blocks, ranking = self._blocks, self._blocks.ranking
        found = self._store.find(space, np.ascontiguousarray(keys))
        keys, found = keys[found != 0], found[found != 0]
        rows = blocks.admit(space, keys)
        if (alone := (rows != 0) & (ranking.parents(rows) == 0)).any():
            ranking.link(rows[alone], blocks.admit(space, self._store.parent_keys(found[alone])))
        if blocks.rows["shape"][rows].any():
            rows = rows[self.lacking(rows, found)]
        self._enqueue(space, rows, (IDLE, KEPT, UNFINISHED), partial)

    def lacking(self, rows: np.ndarray, found: np.ndarray) -> np.ndarray:
        """For each row, whether the pool has more of its block, in the row `found`."""
        lacking, shapes = np.zeros(len(rows), np.bool_), self._blocks.readable(rows)
        for run in self._store.survey(found):
            for number, places in groups(shapes[run.start : run.stop]):
                written = self._blocks.shapes.entries[number].shape if number else ()
                lacking[run.start + places] = _is_better(run.shape, written)
        return lacking

    def take(self) -> list[Flight]:
        """The next few blocks to write, all of one space. There may be none, though more wait."""
        self.catch_up()
        entry = self._pop()
        space, rows, partial = entry.space, entry.rows, entry.partial
        blocks, flights = self._blocks, []
        found = self._store.find(space, blocks.ranking.keys(rows))
        lacking = self.lacking(rows, found)
        self.release(rows[~lacking])
        rows, found = rows[lacking], found[lacking]
        for run in self._store.survey(found):
            alike = rows[run.start : run.stop]
            if partial or is_whole(space, run.shape, (Want(space.whole),)):
                self._pins[alike] = WRITING
                flights.append(Flight(run.shape, alike, self._store.addresses(run.extents)))
            else:
                self._count_out(alike)
                self._pins[alike] = UNFINISHED
                loop = asyncio.get_running_loop()
                loop.call_later(_UNFINISHED_SECONDS, self._give_up_waiting, space, alike)
        self.flights.update(flights)
        return flights

    def split(self, flight: Flight, places: np.ndarray) -> Flight:
        """Move some of a flight's blocks to a flight of their own."""
        part = Flight(flight.shape, flight.rows[places], flight.addresses[places])
        flight.rows[places] = 0
        self.flights.add(part)
        return part

    def end(self, flight: Flight, retry: bool = False) -> None:
        self.flights.remove(flight)
        self.release(rows := flight.rows[flight.rows != 0])
        if retry:
            self._enqueue(flight.shape[0].frame.space, rows, (IDLE, KEPT), True)

    def release(self, rows: np.ndarray) -> None:
        if len(rows):
            self._count_out(rows)
            self._blocks.ranking.release(rows)
            self.keep(rows)
            self._changed()

    def keep(self, rows: np.ndarray) -> None:
        """Pin those of these rows that are written, and that a flush is `keeping`."""
        for is_kept in self.keeping:
            is_written = (self._blocks.rows["shape"][rows] != 0) & (self._pins[rows] == IDLE)
            self._pins[rows[is_written & is_kept[rows]]] = KEPT

    def _wake(self) -> None:
        loop = asyncio.get_running_loop()
        # The steps of a long request are taken in as they come. Together they are a long pause.
        if not self._is_due and self._used + self._listener.unread >= STEP:
            if self._timer:
                self._timer.cancel()
            self._timer, self._is_due = loop.call_soon(self.catch_up), True
        elif not self._timer:
            self._timer = loop.call_later(_GATHER_SECONDS, self.catch_up)

    def _note_use(self, space: Space, keys: np.ndarray, kind: Use | None) -> None:
        self._uses.append((space, keys, kind))
        self._wake()
        if kind is not None:  # only now, so that a request of one step is answered first
            self._used += len(keys)

    def _use(self, space: Space, keys: np.ndarray, kind: Use | None) -> None:
        blocks = self._blocks
        if kind is None:
            self._growth = blocks.ranking.expect(blocks.number_of(space), keys)
        else:
            rows = blocks.admit(space, keys)
            blocks.ranking.use(rows, kind, self._growth)
            self._enqueue(space, rows[blocks.rows["shape"][rows] == 0], (IDLE,))

    def _follow(self, batch: Batch) -> None:
        blocks, stored = self._blocks, batch.kinds == EventKind.STORED
        if not stored.all():
            for note in self._told:
                note(batch.rows[~stored], batch.kinds[~stored])
            keys, evicted = batch.keys[~stored], batch.kinds[~stored] == EventKind.EVICTED
            rows = blocks.find(batch.space, keys)
            self._count_skipped(batch.rows[~stored], evicted & (blocks.rows["shape"][rows] == 0))
            states = self._pins[rows[evicted]]
            self._lines[batch.space.tenant].is_behind |= WAITING in states or WRITING in states
            self._cancel(rows)
            unwritten = (rows != 0) & (blocks.rows["drive"][rows] == 0)
            if unwritten.any():
                unwritten &= self._store.find(batch.space, keys) == 0
                blocks.drop(distinct(rows[unwritten]))
        if stored.any():
            # A block that has grown since its write began starts again.
            self._cancel(blocks.find(batch.space, keys := batch.keys[stored]))
            self.add(batch.space, keys)

    def _count_skipped(self, pool_rows: np.ndarray, is_lost: np.ndarray) -> None:
        """Of the blocks that have left these rows, count the lost ones that were never written."""
        was_written = self._was_written[pool_rows]
        was_written[was_written] = first_places(pool_rows[was_written])
        self._was_written[pool_rows[was_written]] = False
        self._blocks.counts["skipped"] += int((is_lost & ~was_written).sum())

    def _note_evicted(self, space: Space, keys: np.ndarray) -> None:
        found = self._store.find(space, keys)
        self._was_written[found[found != 0]] = True

    def _note_leaving(self, rows: np.ndarray) -> None:
        if self._pins[rows].any():
            self._cancel(rows)
            self._count_out(rows)
            self._changed()

    def _count_out(self, rows: np.ndarray) -> None:
        """Call it before these rows stop being WAITING or WRITING."""
        states = self._pins[rows]
        self._length -= len(distinct(rows[(states == WAITING) | (states == WRITING)]))

    def _cancel(self, rows: np.ndarray) -> None:
        """Void the writes of these rows."""
        if len(rows := rows[self._pins[rows] == WRITING]):
            for flight in self.flights:
                flight.rows[np.isin(flight.rows, rows)] = 0
            self.release(rows)

    def _enqueue(
        self, space: Space, rows: np.ndarray, states: tuple[int, ...], partial: bool = False
    ) -> None:
        wanted = np.zeros(UNFINISHED + 1, np.bool_)
        wanted[list(states)] = True
        if len(rows := rows[(rows != 0) & wanted[self._pins[rows]]]) and self._is_open():
            self._pins[rows] = WAITING
            self._length += len(distinct(rows))
            entry, line = _Entry(space, rows, partial), self._lines[space.tenant]
            line.size += entry.size
            is_urgent = self._blocks.rows["retained"][rows].any()
            (line.queue.appendleft if is_urgent else line.queue.append)(entry)
            if self.size > self._prune_at:
                self._prune_at = math.inf
                turns.to_the_end(self._pruning(), long=True)
            self._changed()

    def _pruning(self) -> turns.Steps[None]:
        """Forget the rows that no longer wait, or have been queued again for another block."""
        work = 0
        for line in [line for line in self._lines.values() if line.size]:
            # For each line anew: by now its tenant may have a row that waited in an earlier one.
            seen = np.zeros(len(self._pins), np.bool_)
            for entry in reversed([*line.late, *line.queue]):
                rows = self._of(entry.space, entry.rows[self._pins[entry.rows] == WAITING])
                work += len(entry.rows) + _ENTRY_ROWS
                line.shorten(entry, rows[~seen[rows]])
                seen[rows] = True
                if work >= _PRUNED_ROWS:
                    work = 0
                    yield
            line.queue, line.late = (
                deque(entry for entry in queue if len(entry.rows))
                for queue in (line.queue, line.late)
            )
        self._prune_at = max(2 * self.size, self._store.pool.capacity)

    def _give_up_waiting(self, space: Space, rows: np.ndarray) -> None:
        self._enqueue(space, self._of(space, rows), (UNFINISHED,), True)
        if not self._is_open():
            self.release(rows[self._pins[rows] == UNFINISHED])

    def _of(self, space: Space, rows: np.ndarray) -> np.ndarray:
        """Without the rows that another space has taken since."""
        return rows[self._blocks.rows["space"][rows] == self._blocks.number_of(space)]

    def _pop(self) -> _Entry:
        tenant = next((t for t, line in self._lines.items() if line.queue or line.late))
        line = self._lines[tenant] = self._lines.pop(tenant)
        if line.is_behind:
            # The oldest would keep leaving the pool halfway through their writes.
            line.late += [line.queue.popleft() for _ in range(len(line.queue) * 3 // 4)]
            line.is_behind = False
        queue = line.queue or line.late
        space, partial = queue[0].space, queue[0].partial
        room, parts = min(-(-_TAKE_BYTES // space.bytes_of(space.whole)), STEP), []
        while room and queue and (queue[0].space, queue[0].partial) == (space, partial):
            parts.append(queue[0].rows[:room])
            line.shorten(queue[0], queue[0].rows[room:])
            if not len(queue[0].rows):
                queue.popleft()
            room -= max(len(parts[-1]), 1)
        rows = np.concatenate(parts)
        rows = self._of(space, rows[self._pins[rows] == WAITING])
        return _Entry(space, rows[first_places(rows)], partial)


@lru_cache(4096)
def _is_better(shape: Shape, written: Shape) -> bool:
    """Whether a block's shape in the pool is worth writing in place of the one on disk."""
    if not shape or _covers(written, shape):
        return False
    space = shape[0].frame.space
    return is_whole(space, shape, (Want(space.whole),)) or _covers(shape, written)


def _covers(shape: Shape, other: Shape) -> bool:
    return not any(
        cover(p.frame.space, shape, Want(p.region, p.frame.packing), p.length).missing
        for p in other
    )
