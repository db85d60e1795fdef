"""Writes the backlog: chooses a drive, makes room on it, and writes straight from the pool."""

import asyncio
import logging
from collections import defaultdict
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from kvd.disk.backlog import Backlog, Flight
from kvd.disk.blocks import Blocks, groups
from kvd.disk.drive import DriveFailed, checksums
from kvd.disk.format import PAGE, folded, seeds_of, stripes_of
from kvd.disk.holes import Holes
from kvd.disk.shapes import NUMBERS, entry_of
from kvd.disk.volume import Volume
from kvd.disk.waiting import Signal, Tasks
from kvd.geometry.piece import Shape
from kvd.system import turns

log = logging.getLogger(__name__)

_FLIGHTS = 5  # on each drive: one is being hashed, and the others keep its threads busy
_AHEAD_PAGES = (2 << 30) // PAGE  # on each drive: enough to write during a commit
_AHEAD_SHARE = 8  # and at most this fraction of it
_EVICTION_STEPS = 8  # for one commit
_WINDOW_SHARE = 64  # of a drive: what is cleared when its holes are all too narrow


class Writer:
    """Runs write-behind. `changed` is set when there is more to write, or more room."""

    def __init__(self, blocks: Blocks, backlog: Backlog, changed: Signal, tasks: Tasks) -> None:
        self._blocks, self._backlog, self._changed = blocks, backlog, changed
        self._tasks = tasks
        # One thread keeps up with a drive, and more would take cores from puts and gets.
        self._hashers: dict[int, Executor] = defaultdict(lambda: ThreadPoolExecutor(1, "disk-hash"))

    async def run(self) -> None:
        backlog = self._backlog
        while True:
            await self._changed.until(lambda: backlog.has_queue)
            for flight in backlog.take():
                try:
                    await self._send(flight)
                except Exception:
                    log.exception("blocks could not be written to the disk")
                backlog.end(flight)
                await turns.stand_back(len(flight.rows))
            await asyncio.sleep(0)

    async def _send(self, flight: Flight) -> None:
        """Start to write all of a flight's blocks that may be written, and that find room."""
        width, blocks = stripes_of(flight.shape).pages, self._blocks
        tenant = flight.shape[0].frame.space.tenant
        if not self._usable(tenant, width, True) or not await self._number(flight.shape):
            return
        while len(places := np.flatnonzero(flight.rows)):
            used_again = not self._usable(tenant, width, False)
            if used_again:
                rows = flight.rows[places]
                places = places[blocks.ranking.returned(rows) | (blocks.rows["retained"][rows] > 0)]
            if not len(places) or not (volumes := self._usable(tenant, width, used_again)):
                return
            roomy = [volume for volume in volumes if volume.has_room(width)]
            if idle := [volume for volume in roomy if volume.flights < _FLIGHTS]:
                volume = min(idle, key=lambda volume: (volume.flights, -volume.pages.free))
                most = min(len(places), volume.budget.left(used_again, tenant) / (width * PAGE))
                pages, slots = volume.allocate(width, int(most))
                volume.budget.spend(len(pages) * width * PAGE, tenant)
                volume.flights += 1
                part = self._backlog.split(flight, places[: len(pages)])
                self._tasks.start(self._write(part, volume, pages, slots))
                if not used_again:
                    await self._evict_ahead(volumes, tenant, 0)
            elif roomy or any(volume.freeing for volume in volumes):
                self._commit_freed(volumes)
                await self._changed.wait()
            elif not await self._make_room(volumes, tenant, width, len(places)):
                if not any(volume.flights for volume in volumes):
                    blocks.orphaned.set()  # a ring of keys has no block that can go first
                    return
                await self._changed.wait()

    def _usable(self, tenant: str, width: int, used_again: bool) -> list[Volume]:
        return [
            volume
            for volume in self._blocks.volumes.values()
            if volume.is_loaded
            and not volume.has_failed
            and width <= min(volume.pages.size, volume.budget.left(used_again, tenant) / PAGE)
        ]

    async def _number(self, shape: Shape) -> int:
        """A shape's number. If the headers are full, the oldest shapes go, with their blocks."""
        blocks = self._blocks
        if not blocks.shapes.add(shape):
            doomed = np.zeros(NUMBERS, np.bool_)
            finding = blocks.shapes.in_the_way_of(shape, blocks.shares.equal_part)
            doomed[await turns.in_turns(finding)] = True
            async for rows in blocks.scan(lambda rows: doomed[rows["shape"]]):
                blocks.counts["evicted"] += blocks.drop(rows)
        return blocks.shapes.add(shape)

    async def _evict_ahead(self, volumes: list[Volume], tenant: str, taken: int) -> None:
        """Make room for what waits, since pages are free only a commit after their eviction.

        `taken` pages of the tenant's have left the backlog, and wait too.
        """
        wanted = self._backlog.size // PAGE + taken
        most = sum(min(volume.pages.size // _AHEAD_SHARE, _AHEAD_PAGES) for volume in volumes)
        room = sum(volume.pages.free + volume.freeing for volume in volumes)
        # Each commit costs two syncs, so it frees a large step.
        if room < min(wanted, most // 4):
            own = min(self._backlog.size_of(tenant) // PAGE + taken, most)
            await self._evict(tenant, own, min(max(wanted, most // 4), most) - room)
            self._commit_freed(volumes)

    async def _evict(self, tenant: str, wanted: int, pages: int) -> bool:
        """Drop up to so many pages, in a few steps if blocks are small. False if none may go."""
        left = pages
        for _ in range(_EVICTION_STEPS):
            dropped = self._blocks.evict(tenant, wanted, left)
            if (left := left - dropped) <= 0 or not dropped:
                break
            await turns.stand_back()
        return left < pages

    def _commit_freed(self, volumes: list[Volume]) -> None:
        for volume in volumes:
            volume.free_soon()

    async def _make_room(self, volumes: list[Volume], tenant: str, width: int, count: int) -> bool:
        """Drop some blocks, since no hole is wide enough. False if none can go."""
        blocks, volume = self._blocks, max(volumes, key=lambda volume: volume.pages.free)
        step = max(volume.pages.size // _AHEAD_SHARE, width)
        if not volume.slots.free or volume.pages.free < step:
            pages = min(width * count, step)
            if await self._evict(tenant, pages, pages):
                await self._evict_ahead(volumes, tenant, width * count)
                await asyncio.sleep(0)
                return True
            if not blocks.shares.is_shared:
                return False
        # The policy's victims lie too far apart, so the neighbours of the widest hole go.
        length = max(volume.pages.size // _WINDOW_SHARE, width)
        if blocks.shares.is_shared:
            window = await self._unprotected(volume, tenant, width, length)
        else:
            start = min(volume.pages.widest().start, volume.pages.size - length)
            window = range(start, start + length)

        def in_window(rows: np.ndarray) -> np.ndarray:
            here = (rows["drive"] == volume.number) & (rows["shape"] != 0)
            ends = rows["page"] + blocks.shapes.pages[rows["shape"]]
            return here & (rows["page"] < window.stop) & (ends > window.start) & bool(window)

        dropped = 0
        async for rows in blocks.scan(in_window):
            dropped += blocks.drop(self._may_go(rows, tenant))
        blocks.counts["evicted"] += dropped
        return dropped > 0 or volume.freeing > 0 or volume.has_room(width)

    async def _unprotected(self, volume: Volume, tenant: str, width: int, length: int) -> range:
        """From `width` to `length` pages with no block that a share protects, or none.

        They have none of the tenant's own either, if it is within its share and that can be.
        """
        blocks, own = self._blocks, self._blocks.shares.number(tenant)
        blocks.charges()
        protected = blocks.ranking.excess() <= 0
        for spares_own in (True, False) if protected[own] else (False,):
            protected[own] = spares_own
            starts, stops = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
            async for rows in blocks.scan(
                lambda r: (
                    (r["drive"] == volume.number) & (r["shape"] != 0) & protected[r["account"]]
                )
            ):
                starts.append(blocks.rows["page"][rows].astype(np.int64))
                stops.append(starts[-1] + blocks.shapes.pages[blocks.rows["shape"][rows]])
            gaps = Holes(volume.pages.size)
            await asyncio.to_thread(gaps.add_all_but, *map(np.concatenate, (starts, stops)))
            if len(gap := gaps.widest()) >= width:
                return gap[:length]
        return range(0)

    def _may_go(self, rows: np.ndarray, tenant: str) -> np.ndarray:
        """The tenant's own of these rows, and of each other's as many as it is over its share."""
        blocks = self._blocks
        sizes, excess = blocks.charges()[blocks.rows["shape"][rows]], blocks.ranking.excess()
        may_go = np.ones(len(rows), np.bool_)
        for number, places in groups(blocks.rows["account"][rows]):
            if number != blocks.shares.number(tenant):
                may_go[places] = np.cumsum(sizes[places]) - sizes[places] < excess[number]
        return rows[may_go]

    async def _write(
        self, flight: Flight, volume: Volume, pages: np.ndarray, slots: np.ndarray
    ) -> None:
        blocks, width = self._blocks, stripes_of(flight.shape).pages
        good = np.zeros(len(pages), np.bool_)
        try:
            sums, steady = await self._transfer(flight, volume, pages)
            self._backlog.catch_up()
            if not volume.has_failed and (shape := blocks.shapes.add(flight.shape)):
                good = steady & (flight.rows != 0)
                rows = flight.rows[good]
                records = blocks.new_records(rows, shape, pages[good], sums[good])
                blocks.place(rows, shape, volume, slots[good], records)
                volume.record(slots[good], records)
                blocks.ranking.advance(flight.shape[0].frame.space.tenant, len(rows) * width)
        except DriveFailed:
            volume.end()
        except Exception:
            log.exception("blocks could not be written to the disk")
        volume.give_back(pages[~good], width, slots[~good])
        volume.flights -= 1
        self._backlog.end(flight, retry=volume.has_failed)
        self._changed.set()

    async def _transfer(
        self, flight: Flight, volume: Volume, pages: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns each block's checksum, and whether its bytes held still while it was written."""
        stripes, keys = stripes_of(flight.shape), self._blocks.ranking.keys(flight.rows)
        seeds = seeds_of(entry_of(flight.shape).digest, keys, stripes)
        addresses = flight.addresses[:, stripes.pieces] + stripes.within
        sizes = np.broadcast_to(stripes.sizes, addresses.shape)
        hashed = await asyncio.wrap_future(
            self._hashers[volume.number].submit(
                checksums, addresses.ravel(), sizes.ravel(), seeds.ravel()
            )
        )
        tables, count = hashed.reshape(addresses.shape), len(stripes.sizes)
        columns = [pages[:, None] * PAGE + stripes.offsets, addresses, sizes, seeds]
        if stripes.table:
            places = tables.ctypes.data + np.arange(len(pages)) * stripes.table
            last = (
                pages * PAGE + stripes.size,
                places,
                np.full_like(pages, stripes.table),
                keys[:, 0],
            )
            columns = [np.column_stack(pair) for pair in zip(columns, last, strict=True)]
        # A put may be writing the layers that a slot still lacks, so such a slot is hashed again.
        is_growing = any(piece.layers != piece.frame.region.layers for piece in flight.shape)
        at, sources, lengths, salts = (column.ravel() for column in columns)
        write = volume.data.write(at, sources, lengths, salts, keep=tables, hashed=is_growing)
        after = (await asyncio.wrap_future(write)).reshape(len(pages), -1)[:, :count]
        return folded(tables), (after == tables).all(axis=1) | (not is_growing)
