"""Writes: wait for rivals, reserve slots, and commit them once the bytes are there."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import Frame, layers_to_word
from kvd.geometry.region import Region
from kvd.store.holds import Hold
from kvd.store.index import blocks, reservation
from kvd.store.index.index import Index
from kvd.store.index.tables import GRANULE, granules
from kvd.store.shares import POLL_SECONDS
from kvd.store.store import Store

_MOST_POLLS = 2500  # for which a write waits for room that other tenants' copies have pinned
_FEW_KEYS = 256  # whose books take a few tenths of a millisecond
_UNNAMED = -1  # beside the reasons in `reservation`: the catalog needs a sweep first
_NO_ROWS = np.zeros(0, np.int64)


class Slots(NamedTuple):
    """Where some layers of one frame go, for the keys from `start` on."""

    start: int
    frame: Frame
    layers: int
    length: int
    extents: np.ndarray


class Write:
    """The right to write a region of some blocks. It is the only one, unless it is `slow`.

    `count` is the number of leading keys that are still to be stored: it falls if the pool is full.
    """

    def __init__(
        self,
        store: Store,
        hold: Hold,
        regions: Sequence[Region],
        active: Iterable["Write"],
        evicting: asyncio.Lock,
    ) -> None:
        self._pool, self._index, self._events = store.pool, store._index, store._events
        self._active, self._evicting = active, evicting
        self._stand_back = store.short_gets.stand_back
        self._tenant = hold.space.tenant
        self._placing = _NO_ROWS
        self._polls, self._is_recalling = 0, False
        self.hold = hold
        self.regions = regions
        self.ended = asyncio.Event()
        self.copying = False  # it has its slots, and will end without waiting for anyone
        self.slow = False  # it waits for a drive or another node, so no put waits for it
        self._private: list[Slots] = []
        blocks.start_writing(self._index.tables, hold.rows)

    @property
    def count(self) -> int:
        return len(self.hold.rows)

    async def reserve(
        self,
        start: int,
        stop: int,
        parts: Sequence[tuple[Frame, int]],
        length: int,
        private: bool = False,
        numa_node: int | None = None,
    ) -> list[Slots]:
        """Slots for the keys from `start` to `stop`, for each (frame, layers to write).

        Private slots are for a writer that may not stop when it is told to: they are new, and
        can go into quarantine. The slots returned end at `count`. They are mostly on `numa_node`.
        A piece that is written layer by layer takes its whole slot at once, so it costs one row.
        """
        index, pool, frames = self._index, self._pool, [frame for frame, _ in parts]
        extents = np.zeros((stop - start, len(parts)), np.int64)
        slots = [Slots(start, *part, length, extents[:, i]) for i, part in enumerate(parts)]
        if private:
            self._private += slots
        fits = sum(frame.size for frame in frames) <= pool.capacity
        nodes, done = pool.nodes, start
        zone = nodes.index(numa_node) if numa_node in nodes else reservation.ANY_ZONE
        size, shares = sum(granules(frame.size) for frame in frames), index.shares

        def attempt(patient: bool) -> tuple[int, int]:
            if not all(map(index.catalog.find, frames)):
                if index.catalog.must_wait(self.hold.space, frames):
                    return 0, _UNNAMED
                index.catalog.add(self.hold.space, frames)
            index.expect_rows(extents[done - start :].size)
            sizes = np.array([(index.catalog.find(f), granules(f.size)) for f in frames])
            rows, out = self.hold.rows[done:stop], extents[done - start :]
            outcome = reservation.reserve(
                index.tables, index.policy, rows, sizes, length, private, patient, zone, out
            )
            self._events.announce()
            return outcome

        while done < min(stop, self.count):
            # So that this write's own slots do not stand in the way of its next ones.
            self._place(
                self.hold.rows[start:stop] if shares.is_shared and not private else _NO_ROWS
            )
            more, reason, patient = 0, reservation.FULL, False
            if fits:
                # Else another write could take the hole that one large slot is gathering, or
                # make it lose count of its evictions.
                async with self._evicting:
                    while True:
                        may_wait = shares.is_shared and self._polls < _MOST_POLLS
                        patient = may_wait and shares.may_recall(self._tenant, size)
                        more, reason = attempt(patient)
                        if more or reason != reservation.PAUSED:
                            break
                        await self._stand_back()
            if reason == _UNNAMED:
                await index.catalog.make_room(self.hold.space, frames)
                continue
            done += more
            if not fits or reason == reservation.CAPPED:
                self._shorten(done)
            elif reason == reservation.FULL:
                await self._make_way(done, patient)
            if done < min(stop, self.count):
                await self._stand_back()
        self._stop_reserving()
        return [part._replace(extents=part.extents[: max(done - start, 0)]) for part in slots]

    def commit(self, written: Sequence[Slots]) -> None:
        """Let readers see these slots, whose bytes are now there."""
        for slots in written:
            rows = self.hold.rows[slots.start : slots.start + len(slots.extents)]
            word = np.uint64(layers_to_word(slots.frame.region.layers, slots.layers))
            blocks.commit(self._index.tables, rows, slots.extents[: len(rows)].copy(), word)
            self.hold.has_grown = True
        self._events.announce()

    def quarantine(self) -> "Quarantine":
        """Keep the private slots that are not committed out of use, past this write's end."""
        return Quarantine(self._index, self._tenant, self._take_private())

    def end(self) -> None:
        """Free what was not committed, and let rival writes start."""
        self._stop_reserving()
        self._free_private()
        blocks.stop_writing(self._index.tables, self.hold.rows)
        self.ended.set()

    async def _make_way(self, done: int, patient: bool) -> None:
        """Wait for room, or make some, for the block after the first `done`."""
        self._recall(patient)
        if patient:
            self._polls += 1
            await asyncio.sleep(POLL_SECONDS)
        elif other := next(
            (w for w in self._active if w.copying and w._tenant == self._tenant), None
        ):
            await other.ended.wait()
        else:
            # Later blocks are of no use without this one, so they give way to it: first half of
            # them, then half of the rest.
            self._shorten(done + (self.count - done) // 2)

    def _place(self, rows: np.ndarray) -> None:
        """Let the slots of these blocks slide, and no longer those of the last call."""
        if len(rows) != len(self._placing):
            placing = self._index.tables.blocks["placing"]
            placing[self._placing] -= 1
            placing[rows] += 1
            self._placing = rows

    def _stop_reserving(self) -> None:
        self._place(_NO_ROWS)
        self._recall(False)

    def _recall(self, is_recalling: bool) -> None:
        """Say whether this write waits for borrowed room. Meanwhile, borrowers pin no more."""
        if is_recalling != self._is_recalling:
            self._index.state["recalls"] += is_recalling - self._is_recalling
            self._is_recalling = is_recalling

    def _take_private(self, first: int = 0) -> np.ndarray:
        """Part with the private slots that are not committed, from the key `first` on."""
        taken = [np.zeros(0, np.int64)]
        for slots in self._private:
            owners = self._index.tables.extents["block"][slots.extents]
            places = np.flatnonzero((slots.extents != 0) & (owners == 0))
            places = places[slots.start + places >= first]
            taken.append(slots.extents[places])
            reservation.disown(self._index.tables, self.hold.rows[slots.start + places], taken[-1])
            slots.extents[places] = 0
        return np.concatenate(taken)

    def _free_private(self, first: int = 0) -> None:
        if self._private:
            reservation.free_all(self._index.tables, self._take_private(first))

    def _shorten(self, count: int) -> None:
        self._place(_NO_ROWS)
        self._free_private(count)
        blocks.stop_writing(self._index.tables, self.hold.rows[count:])
        self.hold.shorten(count)


class Quarantine:
    """Slots that a late write may still reach. Call `lift` once that is impossible."""

    def __init__(self, index: Index, tenant: str, extents: np.ndarray) -> None:
        self._index, self._account = index, index.shares.account(tenant)
        self._extents = extents
        frames, counts = np.unique(index.tables.extents["frame"][extents], return_counts=True)
        self.size = sum(
            count * granules(index.catalog.frames[frame].size) * GRANULE
            for frame, count in zip(frames.tolist(), counts.tolist(), strict=True)
        )
        self._count(self.size)

    def lift(self) -> None:
        reservation.free_all(self._index.tables, self._extents)
        self._count(-self.size)
        self._extents, self.size = self._extents[:0], 0

    def _count(self, change: int) -> None:
        self._index.quarantined += change
        for name in "used", "pinned", "quarantined":
            self._account[name] += change // GRANULE


class Writers:
    """The writes in flight."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._active: dict[Write, None] = {}
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by tenant
        self._evicting = asyncio.Lock()

    @asynccontextmanager
    async def write(
        self, space: Space, keys: np.ndarray, regions: Sequence[Region], slow: bool = False
    ) -> AsyncIterator[Write]:
        """Start when no other write touches these regions of these blocks. Keys must differ.

        So of two replicas, the second finds the bytes there and copies nothing, and takes over
        if the first fails. A `slow` write holds up only other slow ones: it must reserve private
        slots, and commit straight after `wait_for_puts`.
        """
        await self._store.shares.give_way(space.tenant)
        if (catalog := self._store._index.catalog).must_wait(space):
            await catalog.make_room(space)
        with self._store.hold_or_create(space, keys) as hold:
            while rival := self.rival(hold, regions, slow):
                await rival.ended.wait()
            write = self.start(hold, regions)
            write.slow = slow
            try:
                yield write
            finally:
                self.finish(write)

    def start(self, hold: Hold, regions: Sequence[Region]) -> Write:
        """A write that has no `rival`. It lasts until `finish`."""
        write = Write(self._store, hold, regions, self._active, self._evicting)
        self._active[write] = None
        return write

    def finish(self, write: Write) -> None:
        del self._active[write]
        write.end()

    @asynccontextmanager
    async def turn(self, write: Write) -> AsyncIterator[None]:
        """Take turns at reserving: a local put reserves within this, and copies after it.

        So a burst larger than the pool goes through in order, where all at once would fail.
        """
        async with self._turns[write.hold.space.tenant]:
            if write.count > _FEW_KEYS:
                await self._store.short_gets.stand_back()
            yield
        write.copying = True

    async def wait_for_puts(self, write: Write) -> None:
        """Wait for the writes that have overtaken a slow one."""
        while rival := self.rival(write.hold, write.regions, False):
            await rival.ended.wait()

    def rival(self, hold: Hold, regions: Sequence[Region], slow_too: bool) -> Write | None:
        """A write that touches these regions of these blocks."""
        overlapping = {
            write: None
            for write in self._active
            for theirs in write.regions
            for region in regions
            if region.overlaps(theirs)
            and (slow_too or not write.slow)
            and write.hold.space == hold.space
        }
        if not overlapping:
            return None
        busy = hold.rows[self._store._index.tables.blocks["writers"][hold.rows] != 0]
        return next(
            (w for w in overlapping if len(busy) and np.isin(busy, w.hold.rows).any()), None
        )
