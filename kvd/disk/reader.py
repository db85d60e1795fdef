"""The disk as a pull's source. A whole piece goes straight to its slot, and a part by a buffer."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from kvd.disk.blocks import Blocks, groups
from kvd.disk.drive import Drive, DriveFailed, aligned
from kvd.disk.format import PAGE, STRIPE, Stripes, folded, seeds_of, stripes_of
from kvd.disk.runs import copy_runs
from kvd.disk.shapes import Entry
from kvd.disk.volume import Volume
from kvd.errors import PullFailed
from kvd.fetch.inventory import Holding, Inventories, Inventory, inventory_in_steps
from kvd.fetch.source import Copy, Query, Source
from kvd.geometry.model import Space
from kvd.geometry.plan import runs_between
from kvd.store import Use, kept, resumable
from kvd.system import turns

_BUFFER_BYTES = 32 << 20
_MOST_EXPECTED = 1 << 14  # keys from the end of a hit, which the policy notes in one step


def inventory(blocks: Blocks, space: Space, keys: np.ndarray) -> Inventory:
    numbers, kinds = np.unique(blocks.readable(blocks.find(space, keys)), return_inverse=True)
    holdings = [Holding(blocks.shapes.entries[n].shape if n else ()) for n in numbers.tolist()]
    return Inventory(holdings or [Holding()], kinds.astype(np.uint32))


class _Read(NamedTuple):
    """Blocks of one shape on one drive, and where their pieces go."""

    volume: Volume
    entry: Entry
    positions: np.ndarray
    rows: np.ndarray  # copies of the index's rows
    copies: list[Copy]


class DiskSource(Source):
    """Reads for one pull. It pins nothing: a block that leaves meanwhile is reported as lost."""

    name = "the disk"
    is_local = True

    def __init__(self, blocks: Blocks, catch_up: Callable[[], None]) -> None:
        self._blocks, self._catch_up = blocks, catch_up
        self._keys = np.zeros((0, 5), np.uint64)
        self._reads: set[asyncio.Task[np.ndarray | None]] = set()
        self._failed: set[Drive] = set()

    async def offer(self, query: Query, report: Callable[[Inventories], None]) -> NoReturn:
        self._catch_up()
        blocks, self._keys = self._blocks, query.keys
        look = partial(inventory, blocks)
        offered, is_long = {}, turns.is_long([len(query.keys)] * len(query.spaces))
        for space in query.spaces:
            offered[space] = await inventory_in_steps(look, space, query.keys)
            if is_long:
                await asyncio.sleep(0)
        count = resumable({s: found.begun for s, found in offered.items()}, len(query.keys))
        for space, found in offered.items():
            noting = self._noting(space, found.begun, kept(space, count))
            await turns.in_turns(noting, is_long)
        report(offered)
        await asyncio.Event().wait()
        raise AssertionError

    def _noting(self, space: Space, begun: np.ndarray, hit: slice) -> turns.Steps[None]:
        """Tell the disk's eviction of the query, in the steps of `Store.using`."""
        blocks, keys = self._blocks, self._keys
        start = 0 if len(keys) <= _MOST_EXPECTED else max(int(begun.argmin()) - 1, 0)
        growth = blocks.ranking.expect(blocks.number_of(space), keys[start:][:_MOST_EXPECTED])
        for span in reversed(turns.spans(hit.start, hit.stop) or [hit]):
            yield
            rows = blocks.find(space, keys[max(span.start - 1, hit.start) : span.stop])
            blocks.ranking.use(rows, Use.LOOKUP, growth)

    async def fill(self, copies: Sequence[Copy]) -> Sequence[int]:
        together: dict[bytes, list[Copy]] = {}
        for copy in copies:
            together.setdefault(copy.positions.tobytes(), []).append(copy)
        count = sum(len(same[0].positions) for same in together.values())
        await turns.stand_back(count)
        lost: list[int] = []
        reads = [read for same in together.values() for read in self._plan(same, lost)]
        # They run to their end even if the pull does not, and `fence` waits for that.
        tasks = [asyncio.create_task(self._read(read)) for read in reads]
        self._reads.update(tasks)
        if tasks:
            await asyncio.wait(tasks)
        self._reads.difference_update(tasks)
        await turns.stand_back(count)
        for read, task in zip(reads, tasks, strict=True):
            if (sums := task.result()) is None:
                drive = read.volume.drive
                raise PullFailed(f"cannot read {drive.path}: {drive.fault or 'it is closed'}")
            lost += self._check(read, sums)
        return lost

    async def fence(self) -> None:
        if self._reads:
            await asyncio.wait(self._reads)
        for drive in list(self._failed):
            await asyncio.wrap_future(drive.fence())

    def _plan(self, copies: list[Copy], lost: list[int]) -> list[_Read]:
        """The reads for copies of the same blocks. It adds the blocks that are gone to `lost`."""
        blocks, positions, reads = self._blocks, copies[0].positions, []
        rows = blocks.find(copies[0].frame.space, self._keys[positions])
        kinds = blocks.readable(rows).astype(np.int64) << 8 | blocks.rows["drive"][rows]
        for kind, places in groups(kinds):
            entry = blocks.shapes.entries.get(kind >> 8)
            if entry and all(copy.piece in entry.shape for copy in copies):
                own = [copy._replace(addresses=copy.addresses[places]) for copy in copies]
                volume, found = blocks.volumes[kind & 0xFF], blocks.rows.take(rows[places])
                reads.append(_Read(volume, entry, positions[places], found, own))
            else:
                lost += positions[places].tolist()
        return reads

    async def _read(self, read: _Read) -> np.ndarray | None:
        """Each block's checksum, or None if the drive has failed."""
        try:
            return await _restore(read, self._keys[read.positions])
        except DriveFailed:
            read.volume.end()
            self._failed.add(read.volume.drive)
            return None

    def _check(self, read: _Read, sums: np.ndarray) -> list[int]:
        """The positions of the blocks that are damaged, or were removed during the read."""
        blocks = self._blocks
        rows = blocks.find(read.entry.shape[0].frame.space, self._keys[read.positions])
        now, sound = blocks.rows.take(rows), sums == read.rows["checksum"]
        same = np.logical_and.reduce(
            [now[f] == read.rows[f] for f in ("drive", "page", "checksum")]
        )
        blocks.counts["corrupt"] += blocks.drop(np.unique(rows[same & ~sound]))
        return read.positions[~(sound & (now["checksum"] == read.rows["checksum"]))].tolist()


async def _restore(read: _Read, keys: np.ndarray) -> np.ndarray:
    """Read the stripes that the copies need, and copy. Returns each block's checksum."""
    shape = read.entry.shape
    stripes, seeds = stripes_of(shape), seeds_of(read.entry.digest, keys, stripes_of(shape))
    direct: dict[int, Copy] = {}
    narrowed: list[tuple[int, Copy, np.ndarray]] = []
    for copy in read.copies:
        piece = shape.index(copy.piece)
        if copy.frame == copy.piece.frame and piece not in direct:
            direct[piece] = copy
        else:
            runs = runs_between(copy.piece.frame, copy.frame, copy.piece.length)
            narrowed.append((piece, copy, runs))
    needed = _needed(stripes, list(direct), [(piece, runs) for piece, _, runs in narrowed])
    is_buffered = not set(stripes.pieces[needed].tolist()) <= direct.keys()
    size = stripes.pages * PAGE
    step = min(max(_BUFFER_BYTES // size, 1), len(keys)) if is_buffered else len(keys)
    buffer = aligned(step * size * is_buffered)
    homes = buffer.ctypes.data + np.arange(len(keys))[:, None] % step * size
    homes = homes + stripes.offsets[stripes.within == 0]  # [block, piece]
    for piece, copy in direct.items():
        homes[:, piece] = copy.addresses
    tables, starts = np.zeros(seeds.shape, np.uint64), read.rows["page"].astype(np.int64) * PAGE
    for first in range(0, len(keys), step):
        some = slice(first, first + step)
        addresses = homes[some][:, stripes.pieces[needed]] + stripes.within[needed]
        sizes = np.broadcast_to(stripes.sizes[needed], addresses.shape)
        offsets = starts[some, None] + stripes.offsets[needed]
        columns = [offsets, addresses, sizes, seeds[some][:, needed]]
        if len(needed) < len(stripes.sizes):
            places = tables[some].ctypes.data + np.arange(len(offsets)) * stripes.table
            table = np.full_like(places, stripes.table)
            last = starts[some] + stripes.size, places, table, keys[some, 0]
            columns = [np.column_stack(pair) for pair in zip(columns, last, strict=True)]
        at, targets, lengths, salts = (column.ravel() for column in columns)
        reading = read.volume.data.read(at, targets, lengths, salts, keep=(buffer, tables))
        sums = (await asyncio.wrap_future(reading)).reshape(len(offsets), -1)
        tables[some, needed] = sums[:, : len(needed)]
        for piece, copy, runs in narrowed:
            await asyncio.to_thread(
                copy_runs, runs, homes[some, piece], copy.addresses[some], buffer
            )
    return folded(tables)


def _needed(stripes: Stripes, whole: list[int], parts: list[tuple[int, np.ndarray]]) -> np.ndarray:
    """The stripes of some whole pieces, and of some runs of others. Without a table, all."""
    if not stripes.table:
        return np.arange(len(stripes.sizes))
    edges = np.zeros(len(stripes.sizes) + 1, np.int64)
    for piece, runs in parts:
        first = stripes.pieces.searchsorted(piece)
        np.add.at(edges, first + runs[:, 0] // STRIPE, 1)
        np.add.at(edges, first + -(-(runs[:, 0] + runs[:, 2]) // STRIPE), -1)
    return np.flatnonzero((np.cumsum(edges[:-1]) > 0) | np.isin(stripes.pieces, whole))
