"""The small numbers by which the index names spaces and frames, kept in the pool."""

import asyncio
import itertools
import json
import struct
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from kvd.errors import PoolFull
from kvd.geometry.model import OPERATOR, Group, Space
from kvd.geometry.piece import PIECE_LAYERS, Frame
from kvd.geometry.region import Region
from kvd.geometry.shard import Packing
from kvd.store.index.tables import MAX_IDS, Tables
from kvd.store.pool import CATALOG_BYTES, IndexMemory
from kvd.system import turns

T = TypeVar("T")

_PREFIX = struct.Struct("<II")  # the size and CRC-32 of the JSON that follows
_OPEN, _MIDDLE, _CLOSE = b'{"spaces":{', b'},"frames":{', b"}}"
_CAPACITY = CATALOG_BYTES - _PREFIX.size - len(_OPEN + _MIDDLE + _CLOSE)
_NUMBERS_BYTES = len('"65535":[65535,],')  # the most that an entry takes beside its fields
# As shares of a full catalog. Entries go in batches, since each batch rewrites all the others.
_FIRST_SWEEP, _EVICT_ABOVE, _EVICT_DOWN_TO = 1 / 64, 31 / 32, 15 / 16
_STEP_ENTRIES, _STEP_EXTENTS = 256, 1 << 14
_MOST_SWEEPS = 3  # for one addition: a sweep spares what is pinned or written while it runs


class _Section(Generic[T]):
    """The spaces or the frames, by number, with their JSON."""

    def __init__(self, texts: dict[int, bytes]) -> None:
        self.entries: dict[int, T] = {}
        self.texts = texts
        self.sizes = np.zeros(MAX_IDS, np.int32)  # of each text with its comma, or 0
        self._unused = itertools.filterfalse(self.entries.__contains__, itertools.count(1))

    @cached_property
    def text(self) -> bytearray:
        return bytearray(b",").join(self.texts.values())

    def add(self, entry: T, value: str, number: int = 0) -> int:
        number, whole = number or next(self._unused), self.text
        text = f'"{number}":{value}'.encode()
        self.entries[number], self.texts[number], self.sizes[number] = entry, text, len(text) + 1
        whole += b"," * bool(whole) + text
        return number

    def drop(self, number: int) -> T:
        del self.texts[number]
        self.sizes[number] = 0
        vars(self).pop("text", None)
        self._unused = itertools.filterfalse(self.entries.__contains__, itertools.count(1))
        return self.entries.pop(number)


class Catalog:
    """Numbers spaces and frames. When it is full, the least recently used go with their blocks.

    A number is good only while a slot has that frame, or while `keep` counts its user.
    `evict` drops the blocks in some rows. A tenant has the fraction `part_of` it, and no more:
    a pinned block's entries cannot go, so borrowed ones might never come back.

    Only a sweep frees numbers. One runs at a time, in steps, and each step checks anew that what
    it drops is unused. The pool's copy keeps dropped entries until the next `add`.
    """

    def __init__(
        self,
        memory: IndexMemory,
        tables: Tables,
        evict: Callable[[np.ndarray], None],
        part_of: Callable[[str], float],
    ) -> None:
        self._part_of = part_of
        self._loads: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2, np.int64))
        self._memory = memory
        self._tables = tables
        self._evict = evict
        # It is given the spaces that are about to lose their numbers.
        self.on_retire: Callable[[Mapping[int, Space]], None] = lambda _: None
        self.on_evict: Callable[[], None] = lambda: None
        self._kept: dict[Space, int] = {}
        self._by_use: OrderedDict[int, bytes] = OrderedDict()  # the least recently used first
        self._spaces: _Section[Space] = _Section(self._by_use)
        self._frames: _Section[Frame] = _Section({})
        self.spaces, self.frames = self._spaces.entries, self._frames.entries
        self._ids: dict[Space | Frame, int] = {}
        self._space_of = np.zeros(MAX_IDS, np.uint16)  # by frame
        self._frames_in = np.zeros(MAX_IDS, np.int32)  # by space
        self._tenant_of = np.zeros(MAX_IDS, object)  # by space
        self._sweeping = asyncio.Lock()
        self._sweep_at = _FIRST_SWEEP
        self._summed: tuple[int, int] | None = None  # a place in the last copy, and its CRC so far

    def find(self, entry: Space | Frame) -> int:
        """The number of a space or a frame, or 0."""
        return self._ids.get(entry, 0)

    def keep(self, space: Space, users: int) -> None:
        """Count users of a space that may have rows but no slots yet."""
        self._kept[space] = self._kept.get(space, 0) + users
        if not self._kept[space]:
            del self._kept[space]

    def touch(self, space: int) -> None:
        """Make a space the most recently used."""
        self._by_use.move_to_end(space)

    def must_wait(self, space: Space, frames: Sequence[Frame] = ()) -> bool:
        """Whether `make_room` has to come before `add`."""
        if not (new := self._new(space, frames)):
            return False
        return self._sweeping.locked() or not self._fits(space, _load(new), self._sweep_at)

    async def make_room(self, space: Space, frames: Sequence[Frame] = ()) -> None:
        """Sweep if it is time, and then `add`. It may raise PoolFull."""
        self.keep(space, 1)
        try:
            async with self._sweeping:
                more, limit = _load(self._new(space, frames)), self._sweep_at
                for _ in range(_MOST_SWEEPS):
                    if not more.any() or self._fits(space, more, limit):
                        break
                    await turns.in_turns(self._sweep(space, [*map(self.find, frames)], more))
                    limit = 1
                self.add(space, frames)
        finally:
            self.keep(space, -1)

    @asynccontextmanager
    async def naming(self, spaces: Sequence[Space]) -> AsyncIterator[None]:
        """Give numbers to spaces, one in a step, and keep them meanwhile. It may raise PoolFull."""
        for space in spaces:
            self.keep(space, 1)
        try:
            for space in spaces:
                await self.make_room(space)
                await asyncio.sleep(0)
            yield
        finally:
            for space in spaces:
                self.keep(space, -1)

    def add(self, space: Space, frames: Sequence[Frame] = ()) -> None:
        """Give numbers to a space and to frames of it, or raise PoolFull and change nothing."""
        if not (new := self._new(space, frames)):
            return
        if not self._fits(space, _load(new), 1):
            raise _full(len(self.spaces))
        for entry, text in new.items():
            self._enter(entry, text)
        self._save()

    def load(self) -> None:
        """Read the catalog from the pool. Raises ValueError if it is damaged."""
        copy = self._memory.catalogs[int(self._memory.header["catalog"][0]) % 2]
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
        entries: list[tuple[int, Space | Frame]] = [*spaces.items(), *frames.items()]
        for number, entry in entries:
            self._enter(entry, json.dumps(_fields(entry)), number)

    def _new(self, space: Space, frames: Sequence[Frame]) -> dict[Space | Frame, str]:
        wanted: list[Space | Frame] = [space, *frames]
        return {entry: json.dumps(_fields(entry)) for entry in wanted if entry not in self._ids}

    def _fits(self, space: Space, more: np.ndarray, limit: float) -> bool:
        """Whether `more` leaves a tenant within its part, and the catalog no fuller than this."""
        own, total = more + self._loads[space.tenant], sum(self._loads.values(), more)
        return bool(_fullness(own) <= self._part_of(space.tenant) and _fullness(total) <= limit)

    def _enter(self, entry: Space | Frame, text: str, number: int = 0) -> None:
        if isinstance(entry, Space):
            number = self._spaces.add(entry, text, number)
            self._tenant_of[number], self._summed = entry.tenant, None
            self._loads[entry.tenant] += self._spaces.sizes[number], 1
        else:
            space = self._ids[entry.space]
            number = self._frames.add(entry, f"[{space},{text}]", number)
            self._space_of[number] = space
            self._frames_in[space] += 1
            layer = entry.region._replace(layers=1)
            self._tables.state["layer_parts"][0, number] = layer.cells / entry.space.whole.cells
            self._loads[entry.space.tenant] += self._frames.sizes[number], 1
        self._ids[entry] = number

    def _drop(self, section: _Section[Any], number: int, tenant: str) -> None:
        self._loads[tenant] -= section.sizes[number], 1
        self._ids.pop(section.drop(number), None)
        self._summed = None

    def _sweep(self, space: Space, frames: list[int], more: np.ndarray) -> turns.Steps[None]:
        """Drop unused entries, and old ones if need be, for `more` bytes and entries of a space."""
        yield from self._drop_unused(frames)
        is_full = _fullness(sum(self._loads.values(), more)) > _EVICT_ABOVE
        if _fullness(more + self._loads[space.tenant]) > self._part_of(space.tenant) * _EVICT_ABOVE:
            yield from self._evict_oldest(space.tenant, frames, more)
        # Others are over their parts only after a change of the tenants.
        for tenant in list(self._loads) if is_full else ():
            if _fullness(self._loads[tenant]) > self._part_of(tenant):
                yield from self._evict_oldest(tenant, frames, 0 * more)
        # Waiting for twice the size spreads a sweep's cost over many additions.
        self._sweep_at = min(max(2 * _fullness(sum(self._loads.values(), more)), _FIRST_SWEEP), 1)
        for section in self._spaces, self._frames:
            _ = section.text
            yield

    def _drop_unused(self, wanted: list[int]) -> turns.Steps[None]:
        """Drop the frames that have no slot but for the `wanted`, then the spaces without users."""
        slots = self._tables.state["frame_slots"][0]
        unused = (self._frames.sizes != 0) & (slots == 0)
        unused[wanted] = False
        for numbers in _batches(np.flatnonzero(unused)):
            for number in numbers[slots[numbers] == 0].tolist():
                self._frames_in[self._space_of[number]] -= 1
                self._drop(self._frames, number, self.frames[number].space.tenant)
            yield
        for numbers in _batches(np.flatnonzero((self._spaces.sizes != 0) & (self._frames_in == 0))):
            empty = numbers[self._frames_in[numbers] == 0].tolist()
            if retired := {n: self.spaces[n] for n in empty if self.spaces[n] not in self._kept}:
                self.on_retire(retired)
            for number, space in retired.items():
                self._drop(self._spaces, number, space.tenant)
            yield

    def _evict_oldest(self, tenant: str, wanted: list[int], more: np.ndarray) -> turns.Steps[None]:
        """Drop a tenant's least recently used spaces with their blocks, but for what is pinned."""
        staying, kept = np.zeros((2, MAX_IDS), np.bool_)  # frames, and spaces
        staying[wanted] = True
        for start in range(0, self._tables.marks[0]["extents"], _STEP_EXTENTS):
            slots = self._slots_from(start)
            places = np.flatnonzero(slots["frame"])
            staying[slots["frame"][places[self._are_pinned(slots["block"][places])]]] = True
            yield
        users = list(self._kept)
        for start in range(0, len(users), turns.STEP):
            kept[[*map(self.find, users[start : start + turns.STEP])]] = True
            yield
        spaces = np.fromiter(self._by_use, np.int64)
        spaces = spaces[self._tenant_of[spaces] == tenant]
        yield
        part, least = self._part_of(tenant), self._loads_of(spaces, staying, kept)
        if more.any() and _fullness(more + least.sum(1)) > part:
            raise _full(int(np.count_nonzero(least[1])))
        yield
        loads = self._loads_of(spaces, self._frames.sizes != 0, self._spaces.sizes != 0)
        # A space that has most of the catalog to itself must not drive out all the others first.
        order = np.argsort(_fullness(loads) < part / 2, kind="stable")
        gains = (loads - least)[:, order]
        before = (more + loads.sum(1))[:, None] - gains.cumsum(1) + gains
        victims = spaces[order][_fullness(before) > part * _EVICT_DOWN_TO]
        yield
        doomed = np.isin(self._space_of, victims) & (self._frames.sizes != 0) & ~staying
        yield from self._evict_frames(doomed)
        yield from self._drop_unused(wanted)

    def _evict_frames(self, doomed: np.ndarray) -> turns.Steps[None]:
        """Evict the blocks that have a slot of a `doomed` frame, unless they are pinned by now."""
        start = 0
        while len(slots := self._slots_from(start)):
            places = np.flatnonzero(doomed[slots["frame"]])
            if len(places) > _STEP_ENTRIES:
                slots, places = slots[: places[_STEP_ENTRIES]], places[:_STEP_ENTRIES]
            owners = slots["block"][places]
            self._evict(owners[~self._are_pinned(owners)].astype(np.int64))
            self.on_evict()
            start += len(slots)
            yield

    def _slots_from(self, start: int) -> np.ndarray:
        """A step's extents."""
        return self._tables.extents[: self._tables.marks[0]["extents"]][start:][:_STEP_EXTENTS]

    def _are_pinned(self, owners: np.ndarray) -> np.ndarray:
        """For the blocks of some slots. A private slot has none."""
        return (owners == 0) | (self._tables.blocks["pins"][owners] != 0)

    def _loads_of(self, spaces: np.ndarray, frames: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """[bytes or entries, space] with only the marked frames. An empty one counts if `kept`."""
        numbers = np.flatnonzero(frames & (self._frames.sizes != 0))
        owners = self._space_of[numbers]
        sizes = np.bincount(owners, self._frames.sizes[numbers], MAX_IDS)[spaces]
        counts = np.bincount(owners, minlength=MAX_IDS)[spaces]
        return np.array([sizes + self._spaces.sizes[spaces], counts + 1]) * (
            kept[spaces] | (counts != 0)
        )

    def _save(self) -> None:
        # The other copy is written whole before it becomes current, so a crash leaves one good.
        other = 1 - int(self._memory.header["catalog"][0]) % 2
        copy, end = self._memory.catalogs[other].data, _PREFIX.size
        for part in (_OPEN, self._spaces.text, _MIDDLE, self._frames.text, _CLOSE):
            copy[end : end + len(part)] = part
            end += len(part)
        # New frames come last, so the checksum of what stands before them holds.
        start, checksum = self._summed or (_PREFIX.size, 0)
        self._summed = end - len(_CLOSE), zlib.crc32(copy[start : end - len(_CLOSE)], checksum)
        _PREFIX.pack_into(copy, 0, end - _PREFIX.size, zlib.crc32(_CLOSE, self._summed[1]))
        self._memory.header["catalog"] = other
        # Numbers are reused, so damage to the header must not bring the old copy back.
        self._memory.catalogs[1 - other][: _PREFIX.size] = 0


def _full(spaces: int) -> PoolFull:
    return PoolFull(
        f"{spaces} cache groups are leased or being copied, and with their kinds of shard they "
        "are all that the pool can name; release leases"
    )


def _load(new: Mapping[Any, str]) -> np.ndarray:
    """The most bytes that new entries take, and their number."""
    return np.array([sum(len(text) + _NUMBERS_BYTES for text in new.values()), len(new)])


def _fullness(load: np.ndarray) -> Any:
    """The share of the catalog that so many bytes and entries take."""
    return np.maximum(load[0] / _CAPACITY, load[1] / (MAX_IDS - 1))


def _batches(numbers: np.ndarray) -> list[np.ndarray]:
    return [numbers[n : n + _STEP_ENTRIES] for n in range(0, len(numbers), _STEP_ENTRIES)]


def _fields(entry: Any) -> list[Any]:
    if isinstance(entry, Frame):
        paging = [entry.page_tokens] if entry.page_tokens else []
        return [[hex(axis) for axis in entry.region], entry.order, entry.packing, *paging]
    names = [entry.identity.hex(), entry.model_name, entry.group_name]
    tenant = [entry.tenant] if entry.tenant else []
    return [*names, entry.block_tokens, entry.group._fields(), *tenant]


def _space_from(
    identity: str, model: str, group: str, tokens: int, fields: Any, tenant: str = OPERATOR
) -> Space:
    return Space(bytes.fromhex(identity), model, group, tokens, Group(**fields), tenant)


def _frame_from(
    space: Space, axes: list[str], order: str, packing: list[int] | None, page_tokens: int = 0
) -> Frame:
    region = Region(*(int(axis, 16) for axis in axes))
    if region.empty or region & space.whole != region or region.layers.bit_count() > PIECE_LAYERS:
        raise ValueError("the catalog has a region outside its model")
    frame = Frame(space, region, order, Packing(*packing) if packing else None, page_tokens)
    if not frame.has_valid_order:
        raise ValueError("the catalog has a slot of an unknown order")
    return frame
