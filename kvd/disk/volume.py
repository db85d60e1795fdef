"""One opening of a drive: its free room, and the commits that make its index durable.

A record is written only after its block is synced, and pages are used again only after their
record's erasure is. So whenever the power fails, each record on the drive has its block.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from kvd.disk.drive import Drive, DriveFailed, File, aligned
from kvd.disk.format import PAGE, RECORD, Header, Sizes, seals
from kvd.disk.holes import Holes
from kvd.disk.roster import Roster
from kvd.disk.shapes import Shapes
from kvd.disk.write_limit import Budget
from kvd.system import turns

_T = TypeVar("_T")

_PER_PAGE = PAGE // RECORD.itemsize
_COMMIT_SECONDS = 1.0  # at the latest
_STEP = 4 * turns.STEP  # records that are written; four times as many are freed
_MARK_STEP = 1 << 14  # a header is rewritten for so many more records
_UNSAVED_BUDGET = 1 / 64  # of the write limit: what a crash may forget


class Volume:
    """A drive's files, from when they are opened until it fails. `changed` follows each commit."""

    def __init__(
        self,
        number: int,
        drive: Drive,
        files: Sequence[File],
        sizes: Sizes,
        budget: Budget,
        shapes: Shapes,
        roster: Roster,
        changed: Callable[[], None],
    ) -> None:
        self.number, self.drive, self.files, self.sizes = number, drive, files, sizes
        *self.headers, self.index, self.data = files
        self.budget = budget
        self.id, self.sequence, self.mark = "", 0, 0  # as in the header
        self.pages, self.slots = Holes(sizes.pages), Holes(sizes.records)
        self.is_loaded = False  # only then are the holes known, and the shapes of all its blocks
        self.has_failed = False
        self.freeing = 0  # pages that a commit will free
        self.flights = 0  # writes of blocks that are under way
        self._shapes, self._roster, self._changed = shapes, roster, changed
        self._changes: list[tuple[np.ndarray, np.ndarray | None]] = []  # slots, and their records
        self._freed: list[np.ndarray] = []  # [start or stop, range]
        self._saved: object = None  # what the header was made from
        self._turn = asyncio.Lock()
        self._commits: list[asyncio.Task[bool]] = []  # the one that runs, and the next
        self._next: asyncio.Task[bool] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_durable(self) -> bool:
        """Whether a commit would change nothing."""
        return not (self._changes or self.has_failed) and self._saved == self._header_state()

    def has_room(self, width: int) -> bool:
        return self.slots.free > 0 and len(self.pages.widest()) >= width

    def allocate(self, width: int, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The first page and the record's slot for up to `most` blocks of `width` pages."""
        pages = self.pages.take(width, min(most, self.slots.free))
        return pages, self.slots.take(1, len(pages))

    def give_back(self, pages: np.ndarray, width: int, slots: np.ndarray) -> None:
        """Free what was allocated, and never had a record."""
        if len(pages):
            self.pages.add(pages, pages + width)
            self.slots.add(slots, slots + 1)

    def record(self, slots: np.ndarray, records: np.ndarray) -> None:
        """Have the next commit write the records of blocks that have been written."""
        records["seal"] = seals(records, slots)
        self._note(slots, records)

    def erase(self, slots: np.ndarray, pages: np.ndarray, widths: np.ndarray) -> None:
        """Have the next commit erase these records, and then free their slots and pages."""
        slots, pages = slots.astype(np.int64), pages.astype(np.int64)
        self._freed.append(np.stack([pages, pages + widths, slots]))
        self.freeing += int(widths.sum())
        self._note(slots, None)

    def uncommitted(self) -> np.ndarray:
        """The slots whose records are not durable yet."""
        return np.concatenate([np.zeros(0, np.int64), *(slots for slots, _ in self._changes)])

    def commit(self) -> "asyncio.Future[bool]":
        """Make all changes so far durable. It gives False if the drive fails."""
        if not self._next:
            self._next = asyncio.create_task(self._commit())
            self._commits = [*self._commits[-1:], self._next]
        return asyncio.shield(self._next)

    def free_soon(self) -> None:
        """Commit, unless a commit that has begun will free all that is `freeing`."""
        if self._freed:
            self.commit()

    def save_budget(self) -> None:
        """Have the next commit do so."""
        if self.budget.is_unsaved(0):
            self._saved = None

    def end(self) -> None:
        self.has_failed = True
        if self._timer:
            self._timer.cancel()

    def _note(self, slots: np.ndarray, records: np.ndarray | None) -> None:
        if len(slots):
            self._changes.append((slots, records))
            if self.is_loaded and not (self._timer or self.has_failed):
                self._timer = asyncio.get_running_loop().call_later(_COMMIT_SECONDS, self.commit)

    async def _commit(self) -> bool:
        async with self._turn:
            if self._timer:
                self._timer.cancel()
            self._next = self._timer = None
            changes, freed, self._freed = list(self._changes), self._freed, []
            try:
                await self._write(changes)
            except DriveFailed:
                self.end()
            else:
                del self._changes[: len(changes)]
                await self._free(freed)
            self._changed()
            return not self.has_failed

    async def _write(self, changes: list[tuple[np.ndarray, np.ndarray | None]]) -> None:
        if new := [int(slots.max()) for slots, records in changes if records is not None]:
            mark = min((max(new) // _MARK_STEP + 1) * _MARK_STEP, self.sizes.records)
            self.mark = max(self.mark, mark)
            await asyncio.wrap_future(self.data.sync())
        if self._saved != self._header_state() or self.budget.is_unsaved(_UNSAVED_BUDGET):
            await self._write_header()
        for step in _in_steps(changes, lambda change: len(change[0])):
            await self._write_records(step)
        await asyncio.wrap_future(self.index.sync())

    async def _write_records(self, changes: list[tuple[np.ndarray, np.ndarray | None]]) -> None:
        """Rewrite the pages that these records are in. A later change to a slot wins."""
        pages = np.unique(np.concatenate([slots for slots, _ in changes]) // _PER_PAGE)
        buffer = aligned(len(pages) * PAGE)
        rows = pages * PAGE, buffer.ctypes.data + np.arange(len(pages)) * PAGE, PAGE
        if not (await asyncio.wrap_future(self.index.read(*rows, keep=buffer))).all():
            self.drive.fail("its index cannot be read; see the kernel's log")
            raise DriveFailed
        table = buffer.reshape(-1, RECORD.itemsize)  # as bytes, which NumPy copies faster
        for slots, records in changes:
            places = pages.searchsorted(slots // _PER_PAGE) * _PER_PAGE + slots % _PER_PAGE
            table[places] = 0 if records is None else records[:, None].view(np.uint8)
        self.budget.spend(len(buffer))
        await asyncio.wrap_future(self.index.write(*rows, keep=buffer))

    def _header_state(self) -> object:
        return self.id, self.mark, self._shapes.version, self._roster.lists

    async def _write_header(self) -> None:
        """Write both copies, one after the other, so that one is always sound."""
        state, self.sequence = self._header_state(), self.sequence + 1
        shapes = [entry.deflated for entry in self._shapes.entries.values()]
        budget = self.budget.save()
        header = Header(self.id, self.sequence, self.mark, *self._roster.lists, budget, shapes)
        data = await asyncio.to_thread(header.encode)  # it may have 65,535 shapes
        for file in self.headers:
            self.budget.spend(len(data) + -len(data) % PAGE)
            await asyncio.wrap_future(file.write_bytes(0, data))
            await asyncio.wrap_future(file.sync())
        self._saved = state

    async def _free(self, freed: list[np.ndarray]) -> None:
        for step in _in_steps(freed, lambda ranges: ranges.shape[1] // 4):
            starts, stops, slots = np.concatenate(step, axis=1)
            self.pages.add(starts, stops)
            self.slots.add(slots, slots + 1)
            self.freeing -= int((stops - starts).sum())
            await asyncio.sleep(0)


def _in_steps(items: list[_T], work: Callable[[_T], int]) -> Iterator[list[_T]]:
    """The items in lists, each of which is about a step's work."""
    start = done = 0
    for stop, item in enumerate(items, 1):
        done += work(item)
        if done >= _STEP or stop == len(items):
            yield items[start:stop]
            start, done = stop, 0
