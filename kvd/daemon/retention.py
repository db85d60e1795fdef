"""Retentions: callers' wishes that a chain's blocks outlast others for a time.

A retention names blocks, and holds nothing. A tier evicts them last, so it refuses no write for it.
"""

import asyncio
import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from prometheus_client import Counter, Gauge

from kvd.daemon.tiers import Tier, Tiers
from kvd.geometry.limits import MAX_KEYS
from kvd.geometry.model import Model, Space, spaces_of, tenant_of
from kvd.protocol.retention import checked_id, checked_ttl
from kvd.store import GRANULE, RetainedKeys, earlier_places, kept
from kvd.system import turns

MAX_RETENTIONS = 1 << 16
_MAX_PARTS = 1 << 17  # of all retentions in a tier: each has one for each group

_RETENTIONS = Gauge("kvd_retentions", "Retentions that are live.")
_BYTES = Gauge("kvd_retained_bytes", "The size of the blocks that retentions name.", ["tier"])
_LIMIT = Gauge("kvd_retention_limit_bytes", "The most that retentions may name.", ["tier"])
_REFUSED = Counter(
    "kvd_retentions_refused", "Retentions that a tier took in part, or not.", ["tier"]
)

_Keys = dict[Space, list[np.ndarray]]  # packed, and each once; an array is a step's worth
_Name = tuple[Model, str]


def limit_of(tier: Tier) -> int:
    """The bytes of a tier that retentions may name."""
    return tier.capacity // 2


class _Share:
    """What a tier gives to retentions. A block counts once, as if it were there and whole.

    A tenant has its share of the bytes, and an equal part of the blocks and parts.
    """

    def __init__(self, name: str, tier: Tier) -> None:
        self.name, self.tier = name, tier
        self.limit = limit_of(tier)
        # By tenant. In `_blocks` a block counts for each retention, which has its key in memory.
        self._bytes, self._blocks, self._parts = (collections.Counter[str]() for _ in range(3))
        self.refused = _REFUSED.labels(name)
        _BYTES.labels(name).set_function(lambda: sum(list(self._bytes.values())))
        _LIMIT.labels(name).set(self.limit)

    @property
    def size(self) -> int:
        return self._bytes.total()

    def adding(
        self, own: _Keys, keys: np.ndarray, there: dict[Space, np.ndarray]
    ) -> turns.Steps[int]:
        """Add as much of a chain as fits to a retention's keys. Returns how many leading keys.

        It takes what each group needs to resume after them, and earlier blocks that are `there`.
        """
        new, gains = {}, {}
        for space, present in there.items():
            new[space] = yield from _not_among(keys, own.get(space, []))
            unpaid = new[space] & ~(
                yield from _for_each(partial(self.tier.retained.has, space), keys)
            )
            gains[space] = _gains(space, new[space], present), _gains(space, unpaid, present)
        tenant, shares = next(iter(there)).tenant, self.tier.shares
        room = min(
            RetainedKeys.MAX_BLOCKS * shares.equal_part(tenant) - self._blocks[tenant],
            RetainedKeys.MAX_BLOCKS - self._blocks.total(),
            MAX_KEYS - sum(_sizes(own)),
        )
        parts = self._parts[tenant] + len(there.keys() - own.keys())
        room *= parts <= _MAX_PARTS * shares.equal_part(tenant)
        free = self.limit * shares.part(tenant) - self._bytes[tenant]
        count = yield from _most_that_fit(gains, len(keys), max(room, 0), max(free, 0))
        for space, present in there.items():
            wanted = present[:count].copy()
            wanted[kept(space, count)] = True
            for span in turns.spans(0, count):
                yield
                if len(added := keys[span][wanted[span] & new[space][span]]):
                    self._parts[tenant] += space not in own
                    arrays = own.setdefault(space, [])
                    short = [arrays.pop()] if arrays and len(arrays[-1]) < turns.STEP else []
                    arrays.append(np.concatenate([*short, added]))
                    self._count(space, added, 1)
        return count

    def removing(self, own: _Keys) -> turns.Steps[None]:
        for space, arrays in own.items():
            self._parts[space.tenant] -= 1
            while arrays:
                self._count(space, arrays.pop(), -1)
                yield

    def _count(self, space: Space, keys: np.ndarray, change: int) -> None:
        self._blocks[space.tenant] += change * len(keys)
        self._bytes[space.tenant] += self.tier.retained.count(space, keys, change) * _size(space)
        self.tier.mark_retained(space, keys)


@dataclass
class _Retention:
    keys: dict[_Share, _Keys] = field(default_factory=dict)
    until: float = 0.0  # on the event loop's clock
    timer: asyncio.TimerHandle | None = None  # None once it is due

    def sizes(self) -> list[int]:
        """How many blocks it has, for each tier and group."""
        return [size for own in self.keys.values() for size in _sizes(own)]


class Retentions:
    """The live retentions, by model and id. When a share is full, the earlier ones keep it.

    Changes go one at a time, so the room that a long one has found is still there in its last step.
    """

    def __init__(self, tiers: Tiers) -> None:
        self._shares = [_Share(name, tier) for name, tier in tiers.items()]
        self._live: dict[_Name, _Retention] = {}
        self._counts = collections.Counter[str]()  # by tenant
        self._untouched = list(tiers.values())
        self._changing = asyncio.Lock()
        self._due = collections.deque[_Name]()
        self._expiring: asyncio.Task[None] | None = None
        _RETENTIONS.set_function(lambda: len(self._live))

    def live(self) -> collections.Counter[str]:
        """How many each tenant has."""
        return +self._counts

    def retained_bytes(self) -> dict[str, int]:
        """The size of the blocks that they name, by tier."""
        return {share.name: share.size for share in self._shares}

    async def retain(self, model: Model, keys: np.ndarray, id: str, ttl: float) -> int:
        """Begin a retention, or add to it. Returns the most leading keys that a tier took."""
        name = model, checked_id(id)
        until = asyncio.get_running_loop().time() + checked_ttl(ttl)
        async with self._changing:
            while self._untouched:
                await asyncio.to_thread(self._untouched.pop().retained.fault_in)
            retention = self._live.get(name) or _Retention()
            allowed = MAX_RETENTIONS * self._shares[0].tier.shares.equal_part(tenant_of(model))
            admitted = name in self._live or self._counts[tenant_of(model)] < allowed
            part = keys[: RetainedKeys.MAX_BLOCKS // len(model.groups) if admitted else 0]
            is_long = turns.is_long([len(part)] * len(model.groups) + retention.sizes())
            try:
                counts = await turns.in_turns(self._adding(retention, model, part), is_long)
            finally:  # what a cancelled call has added must end too
                self._extend(name, retention, until)
        for share, count in counts.items():
            share.refused.inc(count < len(keys))
        return max(counts.values())

    async def end(self, model: Model, id: str) -> None:
        name = model, checked_id(id)
        await self._changing.acquire()
        # It goes on if the call is cancelled, and so must keep its turn.
        ending = asyncio.create_task(self._end(name))
        ending.add_done_callback(lambda _: self._changing.release())
        await asyncio.shield(ending)

    async def clear(self, model_name: str | None, tenant: str | None = None) -> None:
        """End the retentions of a model and a tenant, where None is any."""
        for number, (model, id) in enumerate(list(self._live)):
            if model_name in (None, model.name) and tenant in (None, tenant_of(model)):
                await self.end(model, id)
            elif number % turns.STEP:
                continue
            await asyncio.sleep(0)

    def _adding(
        self, retention: _Retention, model: Model, keys: np.ndarray
    ) -> turns.Steps[dict[_Share, int]]:
        there, counts = {}, {}
        for space in spaces_of(model):
            if kept(space, len(keys)).start:
                there[space] = yield from _for_each(partial(self._has_whole, space), keys)
            else:  # the group needs them all
                there[space] = np.ones(len(keys), np.bool_)
        for share in self._shares:
            counts[share] = yield from share.adding(
                retention.keys.setdefault(share, {}), keys, there
            )
        return counts

    async def _end(self, name: _Name) -> None:
        if retention := self._live.pop(name, None):
            self._counts[tenant_of(name[0])] -= 1
            if retention.timer:
                retention.timer.cancel()
            steps = (step for share, own in retention.keys.items() for step in share.removing(own))
            await turns.to_the_end(steps, turns.is_long(retention.sizes()))

    def _extend(self, name: _Name, retention: _Retention, until: float) -> None:
        if any(retention.keys.values()) and until > retention.until:
            if retention.timer:
                retention.timer.cancel()
            retention.timer = asyncio.get_running_loop().call_at(until, self._expire, name)
            self._counts[tenant_of(name[0])] += name not in self._live
            retention.until, self._live[name] = until, retention

    def _expire(self, name: _Name) -> None:
        self._live[name].timer = None
        self._due.append(name)
        if not self._expiring or self._expiring.done():
            self._expiring = asyncio.create_task(self._end_due())

    async def _end_due(self) -> None:
        """End one for each turn of the event loop, since thousands may share a deadline."""
        while self._due:
            async with self._changing:
                name = self._due.popleft()
                if name in self._live and not self._live[name].timer:
                    await self._end(name)
            await asyncio.sleep(0)

    def _has_whole(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """Which blocks some tier has."""
        return np.logical_or.reduce([share.tier.has_whole(space, keys) for share in self._shares])


def _size(space: Space) -> int:
    return -(-space.bytes_of(space.whole) // GRANULE) * GRANULE


def _sizes(own: _Keys) -> list[int]:
    return [sum(map(len, arrays)) for arrays in own.values()]


def _for_each(ask: Callable[[np.ndarray], np.ndarray], keys: np.ndarray) -> turns.Steps[np.ndarray]:
    """What `ask` says of each key."""
    answers = np.empty(len(keys), np.bool_)
    for span in turns.spans(0, len(keys)):
        answers[span] = ask(keys[span])
        yield
    return answers


def _not_among(keys: np.ndarray, known: list[np.ndarray]) -> turns.Steps[np.ndarray]:
    """For each key, whether it is not known, and stands here for the first time."""
    start, before = 0, sum(map(len, known))
    both = np.empty((before + len(keys), *keys.shape[1:]), keys.dtype)
    for some in *known, *(keys[span] for span in turns.spans(0, len(keys))):
        both[start : start + len(some)] = some
        start += len(some)
        yield
    return (yield from earlier_places(both))[before:] < 0


def _gains(space: Space, counted: np.ndarray, there: np.ndarray) -> np.ndarray:
    """For each key, how many more `counted` blocks a retention takes with it: 1, 0 or -1."""
    gains = counted.astype(np.int8)
    if early := kept(space, len(there)).start:  # absent ones count only while the window has them
        gains[-early:] -= (counted & ~there)[:early]
    return gains


def _most_that_fit(
    gains: dict[Space, tuple[np.ndarray, np.ndarray]], keys: int, room: float, free: float
) -> turns.Steps[int]:
    """The most leading keys whose new blocks fit in `room`, and the unpaid in `free` bytes."""
    count = 0
    for span in turns.spans(0, keys):
        blocks = np.cumsum(sum(new[span].astype(np.int64) for new, _ in gains.values()))
        size = np.cumsum(
            sum(unpaid[span].astype(float) * _size(s) for s, (_, unpaid) in gains.items())
        )
        if len(fitting := np.flatnonzero((blocks <= room) & (size <= free))):
            count = span.start + int(fitting[-1]) + 1
        room, free = room - blocks[-1], free - size[-1]
        yield
    return count
