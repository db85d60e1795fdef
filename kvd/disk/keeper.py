"""Keeps one drive in use: loads it, sets it aside when it fails, and loads it again."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from kvd.disk.blocks import Blocks
from kvd.disk.drive import Drive, DriveFailed, DriveRefused, File
from kvd.disk.format import FILES, Sizes
from kvd.disk.loading import Loader, read_header
from kvd.disk.roster import Roster, new_id
from kvd.disk.volume import Volume
from kvd.disk.waiting import Signal
from kvd.disk.write_limit import Budget
from kvd.fetch.removal import Removal

log = logging.getLogger(__name__)

_MOST_OWED, _MOST_OWED_KEYS = 1 << 10, 1 << 18  # past these, a drive that is away loses all


class Keeper:
    """One folder of `disk_path`. It sets `changed` when its state does, and calls `on_loaded`."""

    def __init__(
        self,
        number: int,
        drive: Drive,
        sizes: Sizes,
        budget: Budget,
        blocks: Blocks,
        roster: Roster,
        changed: Signal,
        on_loaded: Callable[[], None],
    ) -> None:
        self.number, self.drive, self.budget = number, drive, budget
        self._sizes, self._blocks, self._roster = sizes, blocks, roster
        self._changed, self._on_loaded = changed, on_loaded
        self.volume: Volume | None = None  # while it is loaded
        self.is_loading = True
        self.has_answered = False  # to its first opening
        self.records_found = 0  # by the header that it read last
        self.refusal: DriveRefused | None = None
        self._id = ""  # in the last header that it has loaded
        self._owed: list[Removal] = []  # those that may not be durable on this drive

    async def run(self, others_answered: asyncio.Event) -> None:
        """Runs until it is cancelled. Another drive's header may say that this one is stale."""
        opening = self.drive.open(FILES)
        while True:
            try:
                opened = asyncio.wrap_future(opening)
                opened.add_done_callback(asyncio.Future.exception)  # closing fails it, unheard
                await self._use(await asyncio.shield(opened), others_answered)
            except DriveRefused as refusal:
                self.refusal = refusal
                self.drive.fail(str(refusal).removeprefix(f"cannot use {self.drive.path}: "))
            except DriveFailed:
                pass
            except Exception as error:
                log.exception("the drive at %s could not be loaded", self.drive.path)
                self.drive.fail(f"the daemon failed ({error!r}); see its log, and report this")
            self.volume, self.is_loading, self.has_answered = None, False, True
            if volume := self._blocks.volumes.get(self.number):
                volume.end()
                await self._blocks.lose(volume)
            self._changed.set()
            opening = self.drive.reopen()

    def owe(self, removal: Removal) -> None:
        """Load none of these blocks, until the removal is durable."""
        self._owed.append(removal)
        keys = sum(len(owed.keys) for owed in self._owed if owed.keys is not None)
        is_away = not (self.volume or self.is_loading)
        if is_away and (len(self._owed) > _MOST_OWED or keys > _MOST_OWED_KEYS):
            self._owed[:] = [Removal()]

    def owes(self, removal: Removal) -> bool:
        return removal in self._owed

    async def settle(self, removal: Removal) -> None:
        """Make a removal durable, whose rows have been dropped, unless the drive is away."""
        await self._changed.until(lambda: not self.is_loading)
        if (volume := self.volume) and (volume.is_durable or await volume.commit()):
            with suppress(ValueError):
                self._owed.remove(removal)

    async def _use(self, files: Sequence[File], others_answered: asyncio.Event) -> None:
        """Load the files, and return when they fail."""
        blocks, roster = self._blocks, self._roster
        failed = asyncio.wrap_future(self.drive.failed())
        parts = self._sizes, self.budget, blocks.shapes, roster, self._changed.set
        volume = Volume(self.number, self.drive, files, *parts)
        if header := await read_header(volume):
            volume.id, volume.sequence = header.id, header.sequence
            self.records_found = header.records
            self.budget.restore(header.budget)
            roster.learn(header)
            for other in blocks.volumes.values():
                if roster.is_stale(other.id, other.drive.path):
                    other.drive.fail("it was away during a removal, and will start empty")
        elif self._id:
            async for rows in blocks.scan(lambda rows: rows["drive"] == self.number):
                blocks.counts["corrupt"] += len(rows)
        self._id, self.is_loading, self.has_answered = "", True, True
        self._changed.set()
        await others_answered.wait()
        owed, volume.id = list(self._owed), volume.id or new_id()
        blocks.volumes[self.number] = volume
        is_stale = roster.is_stale(volume.id, self.drive.path)
        await Loader(blocks, volume, self._owed).load(header, is_stale)
        # The id changes only once the removals are durable, and `settle` sees to later ones.
        if not await volume.commit():
            return
        is_copy = [other.id for other in blocks.volumes.values()].count(volume.id) > 1
        if is_copy or roster.has_missed(volume.id):
            volume.id = new_id()
        roster.enter(volume.id, self.drive.path)
        volume.is_loaded = True
        if not await volume.commit():
            return
        self._owed[:] = [removal for removal in self._owed if removal not in owed]
        self.volume, self.is_loading, self._id = volume, False, volume.id
        self.drive.ready()
        for other in blocks.volumes.values():
            if other.is_loaded and not other.is_durable:
                other.commit()  # so that each header has the whole roster
        self._on_loaded()
        self._changed.set()
        await asyncio.shield(failed)
