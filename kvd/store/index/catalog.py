"""The small numbers by which the index names spaces and frames, kept in the pool."""

import itertools
import json
import struct
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from kvd.errors import PoolFull
from kvd.geometry.model import OPERATOR, Group, Space
from kvd.geometry.piece import PIECE_LAYERS, Frame
from kvd.geometry.region import Region
from kvd.geometry.shard import Packing
from kvd.store.index.tables import MAX_IDS, Tables
from kvd.store.pool import CATALOG_BYTES, IndexMemory

T = TypeVar("T")
_Members = OrderedDict[int, list[int]]  # the frames of each space, the least recently used first

_PREFIX = struct.Struct("<II")  # the size and CRC-32 of the JSON that follows
_OPEN, _MIDDLE, _CLOSE = b'{"spaces":{', b'},"frames":{', b"}}"
_CAPACITY = CATALOG_BYTES - _PREFIX.size - len(_OPEN + _MIDDLE + _CLOSE)
_NUMBERS_BYTES = len('"65535":[65535,],')  # the most that an entry takes beside its fields
# As shares of a full catalog. Entries go in batches, since each batch rewrites all the others.
_FIRST_SWEEP, _EVICT_ABOVE, _EVICT_DOWN_TO = 1 / 64, 31 / 32, 15 / 16


class _Section(Generic[T]):
    """The spaces or the frames, by number, with their JSON."""

    def __init__(self) -> None:
        self.entries: dict[int, T] = {}
        self.texts: dict[int, bytes] = {}
        self.text = bytearray()
        self._unused = itertools.filterfalse(self.entries.__contains__, itertools.count(1))

    def add(self, entry: T, value: str, number: int = 0) -> int:
        number = number or next(self._unused)
        self.entries[number], self.texts[number] = entry, f'"{number}":{value}'.encode()
        self.text += b"," * bool(self.text) + self.texts[number]
        return number

    def retain(self, numbers: Iterable[int]) -> list[T]:
        """Put these in this order. Returns all the others, which it drops."""
        self.texts = {number: self.texts[number] for number in numbers}
        self.text = bytearray(b",").join(self.texts.values())
        self._unused = itertools.filterfalse(self.entries.__contains__, itertools.count(1))
        return [self.entries.pop(number) for number in self.entries.keys() - self.texts.keys()]


class Catalog:
    """Numbers spaces and frames. When it is full, the least recently used go with their blocks.

    A number is good only while a slot has that frame, or while `keep` counts its user.
    `evict` drops the blocks in some rows. A tenant has the fraction `part_of` it, and no more:
    a pinned block's entries cannot go, so borrowed ones might never come back.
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
        self._kept: dict[Space, int] = {}
        self._spaces: _Section[Space] = _Section()
        self._frames: _Section[Frame] = _Section()
        self.spaces, self.frames = self._spaces.entries, self._frames.entries
        self._ids: dict[Space | Frame, int] = {}
        self._members: _Members = OrderedDict()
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
        self._members.move_to_end(space)

    def add(self, space: Space, frames: Sequence[Frame] = ()) -> None:
        """Give numbers to a space and to frames of it, or raise PoolFull and change nothing."""
        wanted: list[Space | Frame] = [space, *frames]
        new = {entry: json.dumps(_fields(entry)) for entry in wanted if entry not in self._ids}
        if not new:
            return
        load = len(self._spaces.text) + len(self._frames.text), len(self.spaces) + len(self.frames)
        more = np.array([sum(len(text) + _NUMBERS_BYTES for text in new.values()), len(new)])
        is_over = _fullness(more + self._loads[space.tenant]) > self._part_of(space.tenant)
        if is_over or _fullness(more + load) > self._sweep_at:
            self._sweep(space, [self.find(frame) for frame in frames], more)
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

    def _enter(self, entry: Space | Frame, text: str, number: int = 0) -> None:
        if isinstance(entry, Space):
            number = self._spaces.add(entry, text, number)
            self._members[number], self._summed = [], None
            self._loads[entry.tenant] += len(self._spaces.texts[number]) + 1, 1
        else:
            space = self._ids[entry.space]
            number = self._frames.add(entry, f"[{space},{text}]", number)
            self._members[space].append(number)
            layer = entry.region._replace(layers=1)
            self._tables.state["layer_parts"][0, number] = layer.cells / entry.space.whole.cells
            self._loads[entry.space.tenant] += len(self._frames.texts[number]) + 1, 1
        self._ids[entry] = number

    def _sweep(self, space: Space, frames: list[int], more: np.ndarray) -> None:
        """Drop unused entries, and old ones if need be, for `more` bytes and entries of a space."""
        kept = {self.find(space), *map(self.find, self._kept)}
        used = np.flatnonzero(self._tables.state["frame_slots"][0]).tolist()
        members = self._members_among(kept, {*used, *frames})
        loads = self._tenants_loads(members)
        is_full = _fullness(sum(loads.values(), more)) > _EVICT_ABOVE
        part = self._part_of(space.tenant)
        if _fullness(more + loads.get(space.tenant, 0)) > part * _EVICT_ABOVE:
            members = self._evict_oldest(members, space.tenant, kept, frames, more)
        # Others are over their parts only after a change of the tenants.
        for tenant, own in self._by_tenant(members).items() if is_full else ():
            if _fullness(self._load(own)) > self._part_of(tenant):
                members = self._evict_oldest(members, tenant, kept, frames, 0 * more)
        loads = self._tenants_loads(members)
        if _fullness(needed := sum(loads.values(), more)) > 1:
            raise _full(len(members))
        if retired := {n: space for n, space in self.spaces.items() if n not in members}:
            self.on_retire(retired)
        staying = itertools.chain(*members.values())
        gone: list[Space | Frame] = [*self._spaces.retain(members), *self._frames.retain(staying)]
        for entry in gone:
            self._ids.pop(entry, None)
        self._members, self._summed = members, None
        self._loads.clear()
        self._loads.update(loads)
        # Waiting for twice the size spreads a sweep's cost over many additions.
        self._sweep_at = min(max(2 * _fullness(needed), _FIRST_SWEEP), 1)

    def _evict_oldest(
        self, members: _Members, tenant: str, kept: set[int], frames: list[int], more: np.ndarray
    ) -> _Members:
        """Evict the blocks of a tenant's least recently used spaces. Returns what is left."""
        left, members, part = (
            members.copy(),
            self._by_tenant(members)[tenant],
            self._part_of(tenant),
        )
        slots = self._tables.extents[: self._tables.marks[0]["extents"]]
        owners, numbers = slots["block"][slots["frame"] != 0], slots["frame"][slots["frame"] != 0]
        pinned = (owners == 0) | (self._tables.blocks["pins"][owners] != 0)
        staying = self._members_among(kept, {*np.unique(numbers[pinned]).tolist(), *frames})
        staying = self._by_tenant(staying)[tenant]
        if more.any() and _fullness(more + self._load(staying)) > part:
            raise _full(len(staying))
        load = more + self._load(members)
        loads = {space: self._load({space: own}) for space, own in members.items()}
        # A space that has most of the catalog to itself must not drive out all the others first.
        for space in sorted(members, key=lambda space: _fullness(loads[space]) < part / 2):
            if _fullness(load) <= part * _EVICT_DOWN_TO:
                break
            load -= loads[space]
            if space in staying:
                left[space] = staying[space]
                load += self._load({space: staying[space]})
            else:
                del left[space]
        gone = ~np.isin(numbers, list(itertools.chain(*left.values())))
        self._evict(owners[gone].astype(np.int64))
        return left

    def _by_tenant(self, members: _Members) -> dict[str, _Members]:
        found: dict[str, _Members] = defaultdict(OrderedDict)
        for space, own in members.items():
            found[self.spaces[space].tenant][space] = own
        return found

    def _tenants_loads(self, members: _Members) -> dict[str, np.ndarray]:
        return {tenant: self._load(own) for tenant, own in self._by_tenant(members).items()}

    def _members_among(self, spaces: set[int], frames: set[int]) -> _Members:
        """These spaces, and these frames with theirs."""
        members = ((s, [f for f in own if f in frames]) for s, own in self._members.items())
        return OrderedDict((s, own) for s, own in members if own or s in spaces)

    def _load(self, members: Mapping[int, list[int]]) -> np.ndarray:
        """The bytes that these take, and the number of entries."""
        texts = [self._spaces.texts[space] for space in members]
        texts += [self._frames.texts[frame] for own in members.values() for frame in own]
        return np.array([sum(map(len, texts)) + len(texts), len(texts)])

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


def _fullness(load: np.ndarray) -> float:
    """The share of the catalog that so many bytes and entries take."""
    return max(load[0] / _CAPACITY, load[1] / (MAX_IDS - 1))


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
