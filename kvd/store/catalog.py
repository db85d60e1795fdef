"""The small numbers by which the index names spaces and frames, kept in the pool."""

import itertools
import json
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from kvd.errors import PoolFull
from kvd.geometry.model import Group, Space
from kvd.geometry.piece import PIECE_LAYERS, Frame
from kvd.geometry.region import Region
from kvd.geometry.shard import Packing
from kvd.store.pool import CATALOG_BYTES, Pool
from kvd.store.tables import MAX_IDS

_PREFIX = struct.Struct("<II")  # the size and CRC-32 of the JSON that follows


class Catalog:
    """Entries that nothing uses are dropped when another is added.

    So a number is good only while a slot has that frame, or while `keep` counts its user.
    """

    def __init__(self, pool: Pool, has_slots: Callable[[int], bool]) -> None:
        self._pool = pool
        self._has_slots = has_slots
        self._kept: dict[Space, int] = {}
        self.spaces: dict[int, Space] = {}
        self.frames: dict[int, Frame] = {}
        self._ids: dict[Space | Frame, int] = {}
        self._texts: dict[Space | Frame, str] = {}

    def find(self, entry: Space | Frame) -> int:
        """Its number, or 0."""
        return self._ids.get(entry, 0)

    def keep(self, space: Space, users: int) -> None:
        """Count users of a space that may have rows but no slots yet."""
        self._kept[space] = self._kept.get(space, 0) + users
        if not self._kept[space]:
            del self._kept[space]

    def add(self, space: Space, frames: Sequence[Frame] = ()) -> None:
        """Give numbers to a space and to frames of it."""
        new = [entry for entry in (space, *frames) if entry not in self._ids]
        if not new:
            return
        kept_frames = {n: f for n, f in self.frames.items() if self._has_slots(n) or f in frames}
        used = {space, *self._kept, *(frame.space for frame in kept_frames.values())}
        spaces = {n: s for n, s in self.spaces.items() if s in used}
        for entry in new:
            table: dict[int, Any] = spaces if isinstance(entry, Space) else kept_frames
            table[next(n for n in itertools.count(1) if n not in table)] = entry
        self._save(spaces, kept_frames)

    def load(self) -> None:
        """Raises ValueError if the pool's copy is damaged."""
        copy = self._pool.catalogs[int(self._pool.header["catalog"][0]) % 2]
        size, checksum = _PREFIX.unpack_from(copy)
        data = copy[_PREFIX.size : _PREFIX.size + size].tobytes()
        if zlib.crc32(data) != checksum:
            raise ValueError("the catalog's checksum is wrong")
        try:
            saved = json.loads(data or '{"spaces": {}, "frames": {}}')
            spaces = {int(n): _space_from(*fields) for n, fields in saved["spaces"].items()}
            frames = {
                int(n): _frame_from(spaces[space], *fields)
                for n, (space, fields) in saved["frames"].items()
            }
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"the catalog is malformed: {error!r}") from None
        if not all(0 < n < MAX_IDS for n in (*spaces, *frames)):
            raise ValueError("the catalog has a number out of range")
        self._adopt(spaces, frames)

    def _save(self, spaces: dict[int, Space], frames: dict[int, Frame]) -> None:
        ids = {space: n for n, space in spaces.items()}
        entries: list[Space | Frame] = [*spaces.values(), *frames.values()]
        texts = {entry: self._texts.get(entry) or json.dumps(_fields(entry)) for entry in entries}
        space_list = ",".join(f'"{n}":{texts[space]}' for n, space in spaces.items())
        frame_list = ",".join(f'"{n}":[{ids[f.space]},{texts[f]}]' for n, f in frames.items())
        data = f'{{"spaces":{{{space_list}}},"frames":{{{frame_list}}}}}'.encode()
        record = _PREFIX.pack(len(data), zlib.crc32(data)) + data
        if len(record) > CATALOG_BYTES or max(len(spaces), len(frames)) >= MAX_IDS:
            raise PoolFull(
                f"the pool holds {len(spaces)} cache groups in {len(frames)} kinds of shard, "
                "which is all that it can name; drop old models with `kvd clear`"
            )
        # The other copy is written whole before it becomes current, so a crash leaves one good.
        other = 1 - int(self._pool.header["catalog"][0]) % 2
        self._pool.catalogs[other].data[: len(record)] = record
        self._pool.header["catalog"] = other
        # Numbers are reused, so damage to the header must not bring the old copy back.
        self._pool.catalogs[1 - other][: _PREFIX.size] = 0
        self._texts = texts
        self._adopt(spaces, frames)

    def _adopt(self, spaces: dict[int, Space], frames: dict[int, Frame]) -> None:
        self.spaces, self.frames = spaces, frames
        self._ids = {entry: n for table in (spaces, frames) for n, entry in table.items()}


def _fields(entry: Any) -> list[Any]:
    if isinstance(entry, Frame):
        return [[hex(axis) for axis in entry.region], entry.order, entry.packing]
    names = [entry.identity.hex(), entry.model_name, entry.group_name]
    return [*names, entry.block_tokens, entry.group._fields()]


def _space_from(identity: str, model: str, group: str, tokens: int, fields: Any) -> Space:
    return Space(bytes.fromhex(identity), model, group, tokens, Group(**fields))


def _frame_from(space: Space, axes: list[str], order: str, packing: list[int] | None) -> Frame:
    region = Region(*(int(axis, 16) for axis in axes))
    if region.empty or region & space.whole != region or region.layers.bit_count() > PIECE_LAYERS:
        raise ValueError("the catalog has a region outside its model")
    return Frame(space, region, order, Packing(*packing) if packing else None)
