"""Reads a drive's index into memory, and fits its files to `disk_size`."""

import asyncio
import logging
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from kvd.disk.blocks import Blocks, first_places, groups
from kvd.disk.drive import DriveRefused, File, aligned, checksum
from kvd.disk.format import PAGE, RECORD, VERSION, Header, OtherVersion, seals, stripes_of
from kvd.disk.holes import joined
from kvd.disk.removed import Removed
from kvd.disk.volume import Volume
from kvd.fetch.removal import Removal
from kvd.geometry.piece import Shape
from kvd.store import shape_from_text
from kvd.system import turns

log = logging.getLogger(__name__)

_STEP = 4 * turns.STEP  # records; with half as many, an index loaded a tenth more slowly
_READ_RECORDS = 1 << 15
_MOVE_BYTES = 32 << 20
_SHAPES_STEP = 64


async def read_header(volume: Volume) -> Header | None:
    """The newest sound copy. It puts that copy's file last, so that it is overwritten last."""
    found: dict[File, Header] = {}
    for file in volume.headers:
        data = await asyncio.wrap_future(file.read_bytes(0, file.size // PAGE * PAGE))
        try:
            if header := Header.decode(data.tobytes()):
                found[file] = header
        except OtherVersion as version:
            raise DriveRefused(
                f"cannot use {volume.drive.path}: its files have format {version}, and this "
                f"release reads format {VERSION}; upgrade kvd, or delete them"
            ) from None
    volume.headers.sort(key=lambda file: found[file].sequence if file in found else -1)
    return found.get(volume.headers[-1])


class Loader:
    """Loads one volume, without the blocks that `removals` name. That list may grow meanwhile."""

    def __init__(self, blocks: Blocks, volume: Volume, removals: Sequence[Removal]) -> None:
        self._blocks, self._volume = blocks, volume
        self._removed = Removed(removals, blocks.retained.hashes)
        self._shapes: dict[int, Shape] = {}
        self._found_pages = volume.data.size // PAGE
        none = np.zeros(0, np.int64)
        self._used_pages, self._used_slots = [(none, none)], [(none, none)]
        # Slots, records and width of the blocks that lie past a smaller size's end.
        self._outside: list[tuple[np.ndarray, np.ndarray, int]] = []

    async def load(self, header: Header | None, is_stale: bool) -> None:
        """Afterwards the volume is durable and takes writes. Raises DriveFailed."""
        volume = self._volume
        records = volume.index.size // PAGE * PAGE // RECORD.itemsize
        if header and not is_stale:
            self._blocks.counts["corrupt"] += records < header.records
            volume.mark = min(header.records, records)
            await self._read_shapes(header)
        elif volume.index.size:
            await self._wipe(min(records, _READ_RECORDS), is_stale)
        await self._give_back_room(header)
        for file, size in zip(volume.files, volume.sizes.of_files, strict=True):
            if file.size < size:
                await asyncio.wrap_future(file.resize(size))
        await self._read_index()
        for holes, used in ((volume.pages, self._used_pages), (volume.slots, self._used_slots)):
            await asyncio.to_thread(
                holes.add_all_but, *map(np.concatenate, zip(*used, strict=True))
            )
        await self._move_inside()
        await volume.commit()  # the records past the new end are erased while the header shows them
        volume.mark = min(volume.mark, volume.sizes.records)
        await volume.commit()
        # Also at the right size: that fills the holes of a file that was copied or cut.
        for file, size in zip(volume.files, volume.sizes.of_files, strict=True):
            await asyncio.wrap_future(file.resize(size))

    async def _give_back_room(self, header: Header | None) -> None:
        """Cut off unused ends. A start that found the drive too small may have filled it so."""
        volume = self._volume
        used = dict.fromkeys(volume.headers, len(header.encode()) if header else 0)
        used[volume.index] = volume.mark * RECORD.itemsize
        for file, size in zip(volume.files, volume.sizes.of_files, strict=True):
            if used.get(file, file.size) <= size < file.size:
                await asyncio.wrap_future(file.resize(size))

    async def _wipe(self, records: int, is_stale: bool) -> None:
        volume = self._volume
        if is_stale:
            log.warning("%s was away during a removal, so it starts empty", volume.drive.path)
        elif lost := int(np.count_nonzero((await self._read(0, records))["seal"])):
            log.warning("%s has lost both headers, so it starts empty", volume.drive.path)
            self._blocks.counts["corrupt"] += lost
        await asyncio.wrap_future(volume.index.resize(0))

    async def _read_shapes(self, header: Header) -> None:
        for number, deflated in enumerate(header.shapes, 1):
            text = zlib.decompress(deflated)
            with suppress(ValueError):  # a later release's, whose blocks are dropped
                self._shapes[checksum(text)] = shape_from_text(text.decode())
            if not number % _SHAPES_STEP:
                await asyncio.sleep(0)

    async def _read(self, start: int, stop: int) -> np.ndarray:
        size = RECORD.itemsize
        read = self._volume.index.read_bytes(start * size, (stop - start) * size)
        return (await asyncio.wrap_future(read)).view(RECORD)

    async def _read_index(self) -> None:
        mark = self._volume.mark
        for start in range(0, mark, _READ_RECORDS):
            records = await self._read(start, min(start + _READ_RECORDS, mark))
            for first in range(0, len(records), _STEP):
                self._take(start + first, records[first : first + _STEP])
                await turns.stand_back(turns.STEP)

    def _take(self, start: int, records: np.ndarray) -> None:
        slots = start + np.arange(len(records))
        sound = (records["seal"] == seals(records, slots)) & (records["key"][:, 4] != 0)
        if not sound.all():
            damaged = ~sound & records.view(np.uint64).reshape(len(records), -1).any(axis=1)
            self._blocks.counts["corrupt"] += int(damaged.sum())
            self._erase(slots[damaged])
            records, slots = records[sound], slots[sound]
        for digest, places in groups(records["shape"]):
            alike = records if len(places) == len(records) else records[places]
            if digest in self._shapes:
                self._take_alike(self._shapes[digest], slots[places], alike)
            else:
                self._erase(slots[places])

    def _take_alike(self, shape: Shape, slots: np.ndarray, records: np.ndarray) -> None:
        sizes, width = self._volume.sizes, stripes_of(shape).pages
        ends = records["page"].astype(np.int64) + width
        cut = ends > self._found_pages
        self._blocks.counts["corrupt"] += int(cut.sum())
        inside = ~cut & (ends <= sizes.pages) & (slots < sizes.records)
        if not inside.all():
            self._erase(slots[cut])
            if (outside := ~cut & ~inside).any():
                self._outside.append((slots[outside], records[outside], width))
                # Some of their pages may be inside, and must last until they have moved.
                self._used_pages.append(joined(ends[outside] - width, ends[outside]))
                self._used_slots.append(joined(slots[outside], slots[outside] + 1))
            slots, records, ends = slots[inside], records[inside], ends[inside]
        placed = self._place(shape, slots, records)
        self._erase(slots[~placed])
        self._used_pages.append(joined(ends[placed] - width, ends[placed]))
        self._used_slots.append(joined(slots[placed], slots[placed] + 1))

    def _place(self, shape: Shape, slots: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Put blocks in the index. Returns for each whether it was taken."""
        blocks, space = self._blocks, shape[0].frame.space
        keys, expired = records["key"].copy(), blocks.is_too_old(records["written"])
        blocks.counts["expired"] += int(expired.sum())
        keys[expired | self._removed.among(space, keys)] = 0
        if not keys.any() or not (number := blocks.shapes.add(shape)):
            return np.zeros(len(records), np.bool_)
        rows = blocks.admit(space, keys)
        # Of two copies, this one is known to be durable. It stays unless only the other is whole.
        if not blocks.shapes.whole[number]:
            rows[blocks.shapes.whole[blocks.rows["shape"][rows]]] = 0
        placed = first_places(rows) & (rows != 0)
        if not placed.all():
            rows, slots, records = rows[placed], slots[placed], records[placed]
        blocks.on_loading(rows)
        blocks.place(rows, number, self._volume, slots, records)
        parents = blocks.admit(space, records["parent"])
        away = parents[(parents != 0) & (blocks.rows["drive"][parents] == 0)]
        blocks.rows["drive"][away] = self._volume.number
        blocks.ranking.link(rows, parents)
        return placed

    def _erase(self, slots: np.ndarray) -> None:
        """Erase records whose pages are free anyway."""
        if len(slots):
            self._volume.erase(slots, np.zeros_like(slots), np.zeros_like(slots))
            self._used_slots.append(joined(slots, slots + 1))  # until the commit

    async def _move_inside(self) -> None:
        """Copy the blocks that lie past the end into the holes, for as long as they fit."""
        for _, records, width in self._outside:
            shape, step = self._shapes[int(records["shape"][0])], -(-_MOVE_BYTES // (width * PAGE))
            for start in range(0, len(records), step):
                await self._move(shape, records[start : start + step].copy())
        if self._outside:
            await self._volume.commit()
        for slots, records, width in self._outside:
            self._volume.erase(slots, records["page"], np.full(len(slots), width))

    async def _move(self, shape: Shape, records: np.ndarray) -> None:
        volume, width = self._volume, stripes_of(shape).pages
        pages, slots = volume.allocate(width, len(records))
        self._blocks.counts["evicted"] += len(records) - len(pages)
        if len(records := records[: len(pages)]):
            size = width * PAGE
            buffer = aligned(len(pages) * size)
            addresses = buffer.ctypes.data + np.arange(len(pages)) * size
            for move, at in ((volume.data.read, records["page"]), (volume.data.write, pages)):
                await asyncio.wrap_future(move(at * PAGE, addresses, size, keep=buffer))
            volume.budget.spend(len(buffer))
            records["page"] = pages
            placed = self._place(shape, slots, records)
            volume.record(slots[placed], records[placed])
            volume.give_back(pages[~placed], width, slots[~placed])
