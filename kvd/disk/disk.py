"""The disk tier as the daemon sees it."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kvd.disk.backlog import Backlog
from kvd.disk.blocks import DROP_STEP, MAX_DRIVES, Blocks, distinct
from kvd.disk.drive import Drive, DriveFailed
from kvd.disk.events import Batch, Listener
from kvd.disk.flush import Flush
from kvd.disk.format import HEADER_FIELDS_BYTES, MAX_DISK_SIZE, MAX_RECORDS, PAGE, sizes_for
from kvd.disk.keeper import Keeper
from kvd.disk.reader import DiskSource, inventory
from kvd.disk.roster import Roster
from kvd.disk.shapes import NUMBERS, Shapes
from kvd.disk.upkeep import Upkeep
from kvd.disk.waiting import Signal, Tasks, within
from kvd.disk.warmup import warm_up
from kvd.disk.write_limit import Budget
from kvd.disk.writer import Writer
from kvd.errors import InvalidRequest
from kvd.fetch.inventory import Inventory
from kvd.fetch.removal import Removal
from kvd.fetch.source import Source
from kvd.geometry.model import Space
from kvd.store import EventKind, Store
from kvd.system.units import format_size

_START_SECONDS = 2.0  # that a drive may hold up the start
_OPEN_SECONDS = 10.0  # and then the other drives, flushes and removals
_CLOSE_SECONDS = 2.0  # for the last commit, and again for the unlocking
_MAX_ROWS = 1 << 27  # their address space must be there, even if it is never touched
_ROW_BYTES = 100


def index_bytes(drives: int, size: int, block_bytes: int) -> int:
    """The memory that the index takes, when drives of this size are full of such blocks."""
    blocks = min(size // max(block_bytes, PAGE), MAX_RECORDS)
    return min(drives * blocks, _MAX_ROWS) * _ROW_BYTES


class DriveStats(NamedTuple):
    path: str
    capacity: int  # bytes for blocks
    used: int
    problem: str  # why it is not in use, or empty
    faults: int
    read_bytes: int
    written_bytes: int
    write_budget: float  # the bytes that it may write now


class DiskStats(NamedTuple):
    drives: list[DriveStats]
    blocks: int
    backlog_blocks: int
    corrupt_blocks: int
    evicted_blocks: int
    expired_blocks: int
    skipped_blocks: int  # the pool evicted them before they were written


class Disk:
    """Keeps the pool's blocks on some drives. Every method belongs on the store's event loop.

    `size` and `write_limit`, in bytes a day or None for no limit, are for each drive. `max_age`
    and the drives' `deadline` are in seconds. It is a `LocalTier` for pulls, and a `Tier` for
    watchers, retentions and the directory.
    """

    def __init__(
        self,
        store: Store,
        paths: Sequence["str | os.PathLike[str]"],
        size: int,
        write_limit: int | None = None,
        max_age: float | None = None,
        deadline: float = 10.0,
    ) -> None:
        if size > MAX_DISK_SIZE:
            raise InvalidRequest(
                f"disk_size is at most {format_size(MAX_DISK_SIZE)}; to use more of a drive, list "
                "several folders on it in disk_path"
            )
        if len(paths) > MAX_DRIVES:
            raise InvalidRequest(f"disk_path names over {MAX_DRIVES} folders; give fewer")
        self._store, self._sizes = store, (sizes := sizes_for(size))
        self.capacity = len(paths) * sizes.pages * PAGE
        self.max_rows = min(len(paths) * sizes.records + store.max_rows, _MAX_ROWS)
        shapes = Shapes(sizes.header - HEADER_FIELDS_BYTES)
        self._blocks = blocks = Blocks(
            self.max_rows,
            len(paths) * sizes.pages,
            shapes,
            max_age,
            -(-sizes.pages // sizes.records),
        )
        self.shares = blocks.shares
        self.retained = blocks.retained
        self._roster, self._changed = Roster(), Signal()
        self._keepers = [
            Keeper(
                number,
                Drive(path, deadline),
                sizes,
                Budget(write_limit, sizes.pages * PAGE, blocks.shares.parts),
                blocks,
                self._roster,
                self._changed,
                self._note_arrival,
            )
            for number, path in enumerate(paths, 1)
        ]
        self._backlog = Backlog(store, blocks, self._takes_writes, self._changed.set)
        self._upkeep = Upkeep(store, blocks, lambda: all(k.volume for k in self._keepers))
        self._has_loaded = False  # until then, any block of the pool may be on disk already
        self._is_settling = False  # a drive has arrived, and the pool is not compared with it yet
        self._tasks = Tasks()

    async def start(self) -> None:
        """Lock the folders, and begin to load and to write behind. Raises DriveRefused."""
        warm_up()
        answered = asyncio.Event()
        for keeper in self._keepers:
            self._tasks.start(keeper.run(answered))
        await within(_START_SECONDS, self._all_answered())
        if refusal := next((k.refusal for k in self._keepers if k.refusal), None):
            await self.close()
            raise refusal
        self._tasks.start(Writer(self._blocks, self._backlog, self._changed, self._tasks).run())
        self._tasks.start(self._give_up_on_silent(answered))
        self._tasks.start(self._upkeep.run())
        self._tasks.start(self._settle())

    @property
    def loading(self) -> bool:
        """Whether some drive's index is still being read."""
        return self._is_settling or any(keeper.is_loading for keeper in self._keepers)

    @property
    def records_found(self) -> int:
        """How many records the drives' headers announced, which is what a load must read."""
        return sum(keeper.records_found for keeper in self._keepers)

    async def loaded(self) -> None:
        """Wait until each drive is in use, or has failed."""
        await self._changed.until(lambda: not self.loading)

    async def close(self) -> None:
        """Make what has been written durable, if that is quickly done, and unlock the folders."""
        self._backlog.close()
        volumes = [keeper.volume for keeper in self._keepers if keeper.volume]
        await self._tasks.stop()
        for volume in volumes:
            volume.save_budget()
        if commits := [volume.commit() for volume in volumes if not volume.is_durable]:
            await asyncio.wait(commits, timeout=_CLOSE_SECONDS)
        for volume in self._blocks.volumes.values():
            volume.end()
        closed = [asyncio.wrap_future(keeper.drive.close()) for keeper in self._keepers]
        await asyncio.wait(closed, timeout=_CLOSE_SECONDS)

    async def flush(self, timeout: float, tenant: str | None = None) -> int:
        """Make the pool's blocks durable, or a tenant's. Returns how many whole ones are not.

        It returns before its time if waiting cannot help, as at the write limit.
        """
        flush = Flush(self._store, self._blocks, self._backlog, self._changed)
        with self._backlog.telling(flush.note_leaving):
            await flush.list_blocks(tenant)
            try:
                left = await within(timeout, self._flush(flush))
            finally:
                flush.end()
            return await flush.count() if left is None else left

    async def remove(self, spaces: Iterable[Space], keys: np.ndarray) -> int:
        """Drop these blocks for good, after the store has. Returns how many there were.

        Raises DriveFailed if a drive is away, and no other can note that it has missed this.
        """
        return await asyncio.shield(self._remove(Removal(None, frozenset(spaces), keys)))

    async def clear(self, model_name: str | None, tenant: str | None = None) -> int:
        """Drop the blocks of a model and a tenant, where None is any, as `remove` does."""
        return await asyncio.shield(self._remove(Removal(model_name, tenant=tenant)))

    def inventory(self, space: Space, keys: np.ndarray) -> Inventory:
        """What a source would offer now."""
        return inventory(self._blocks, space, keys)

    def source(self) -> Source:
        """A local source for one pull."""
        return DiskSource(self._blocks, self._backlog.catch_up)

    @property
    def used_rows(self) -> int:
        """Every block's row is below this."""
        return self._blocks.ranking.used_rows

    def listen(self, wake: Callable[[], None]) -> Listener:
        """Follow the disk's events from now on. `wake` should only set a flag or a timer."""
        return Listener(self._blocks.listeners, wake)

    def blocks_in(self, rows: np.ndarray) -> list[Batch]:
        """The blocks in these rows, as STORED events."""
        return self._blocks.blocks_in(rows)

    def has_whole(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """For each key, whether its block has every shard and layer."""
        blocks = self._blocks
        return blocks.shapes.whole[blocks.readable(blocks.find(space, keys))]

    def mark_retained(self, space: Space, keys: np.ndarray) -> None:
        """Note that these keys have come into `retained`, or have left it."""
        retained = self.retained.has(space, keys)
        self._blocks.ranking.set_retained(self._blocks.find(space, keys), retained)
        self._backlog.add(space, keys[retained])

    def stored(self) -> dict[Space, tuple[int, int]]:
        """The blocks and bytes of each space that has any."""
        return self._blocks.stored()

    def stats(self) -> DiskStats:
        blocks = self._blocks
        drives = [
            DriveStats(
                str(keeper.drive.path),
                self._sizes.pages * PAGE,
                int(blocks.used_pages[keeper.number]) * PAGE,
                keeper.drive.fault or "",
                keeper.drive.faults,
                keeper.drive.read_bytes,
                keeper.drive.written_bytes,
                keeper.budget.left(),
            )
            for keeper in self._keepers
        ]
        counts = (blocks.counts[name] for name in ("corrupt", "evicted", "expired", "skipped"))
        return DiskStats(drives, int(blocks.shapes.blocks.sum()), len(self._backlog), *counts)

    async def _flush(self, flush: Flush) -> int:
        left = None
        while True:
            await self.loaded()
            faults = self._faults()
            await self._upkeep.drop_orphans()
            await flush.write()
            await self._upkeep.drop_orphans()
            before, left = left, await flush.count()
            if not left:
                return 0
            if not self._takes_writes():
                await self._changed.until(self._takes_writes)
            elif before is not None and left >= before and faults == self._faults():
                return left
            await flush.keep()

    async def _all_answered(self) -> None:
        await self._changed.until(lambda: all(k.has_answered for k in self._keepers))

    async def _give_up_on_silent(self, answered: asyncio.Event) -> None:
        """No drive loads before this ends: a slow one may know that another missed a removal."""
        await within(_OPEN_SECONDS, self._all_answered())
        for keeper in self._keepers:
            if not keeper.has_answered:
                keeper.drive.fail("it does not answer; see the kernel's log")
        answered.set()

    def _faults(self) -> int:
        return sum(keeper.drive.faults for keeper in self._keepers)

    def _takes_writes(self) -> bool:
        return self._has_loaded and any(k.volume and not k.volume.has_failed for k in self._keepers)

    def _note_arrival(self) -> None:
        self._is_settling = True

    async def _settle(self) -> None:
        """Compare the pool with the disk, whenever a drive has arrived or events were lost."""
        keepers, backlog = self._keepers, self._backlog
        await self._changed.until(lambda: not any(k.is_loading and k.has_answered for k in keepers))
        self._has_loaded = True
        while True:
            await self._changed.until(lambda: self._is_settling or backlog.has_lost_events)
            volumes = [keeper.volume for keeper in keepers]
            await backlog.rescan()
            await self._upkeep.sweep()
            if volumes == [keeper.volume for keeper in keepers]:
                self._is_settling = False
                self._changed.set()

    async def _remove(self, removal: Removal) -> int:
        for keeper in self._keepers:
            keeper.owe(removal)
        with self._upkeep.removing():
            count = await self._drop(removal)
        await asyncio.gather(*(keeper.settle(removal) for keeper in self._keepers))
        # A drive that has returned meanwhile takes the removal as it loads, so it has missed none.
        await self._changed.until(lambda: not any(k.is_loading for k in self._keepers))
        volumes = [k.volume for k in self._keepers if k.volume and not k.owes(removal)]
        away = [k.drive.path for k in self._keepers if k.volume not in volumes]
        self._roster.note_removal([volume.id for volume in volumes], away)
        noted = [volume.is_durable or await volume.commit() for volume in volumes]
        if not any(noted):
            drive = self._keepers[0].drive
            raise DriveFailed(
                f"the removal has not reached {drive.path} ({drive.fault}). It will when the drive "
                "is back, unless the daemon restarts first: then repeat it, or delete the files"
            )
        return count

    async def _drop(self, removal: Removal) -> int:
        blocks, count = self._blocks, 0
        self._backlog.catch_up()
        if removal.spaces is not None and removal.keys is not None:
            for space in removal.spaces:
                for start in range(0, len(removal.keys), DROP_STEP):
                    rows = blocks.find(space, removal.keys[start : start + DROP_STEP])
                    count += blocks.drop(distinct(rows), EventKind.REMOVED)
                    await asyncio.sleep(0)
            return count
        doomed = np.zeros(NUMBERS, np.bool_)
        for number, space in blocks.spaces.items():
            doomed[number] = removal.covers(space)
        async for rows in blocks.scan(lambda rows: doomed[rows["space"]]):
            count += blocks.drop(rows, EventKind.CLEARED)
        if removal.model_name is None and removal.tenant is None:
            blocks.ranking.unlearn()
        return count
