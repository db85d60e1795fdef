"""Retentions: callers' wishes that a chain's blocks outlast others for a time.

A retention names blocks, and holds nothing. A tier evicts them last, so it refuses no write for it.
"""

import asyncio
import collections
from dataclasses import dataclass, field

import numpy as np
from prometheus_client import Counter, Gauge

from kvd.daemon.tiers import Tier, Tiers
from kvd.geometry.limits import MAX_KEYS
from kvd.geometry.model import Model, Space, spaces_of, tenant_of
from kvd.protocol.retention import checked_id, checked_ttl
from kvd.store import GRANULE, RetainedKeys, first_occurrences, kept

MAX_RETENTIONS = 1 << 16
_MAX_PARTS = 1 << 17  # of all retentions in a tier: each has one for each group
_STEP_BLOCKS = 1 << 15  # in all groups, between two turns of the event loop

_RETENTIONS = Gauge("kvd_retentions", "Retentions that are live.")
_BYTES = Gauge("kvd_retained_bytes", "The size of the blocks that retentions name.", ["tier"])
_LIMIT = Gauge("kvd_retention_limit_bytes", "The most that retentions may name.", ["tier"])
_REFUSED = Counter(
    "kvd_retentions_refused", "Retentions that a tier took in part, or not.", ["tier"]
)

_NO_KEYS = np.zeros((0, 5), np.uint64)
_Keys = dict[Space, np.ndarray]  # packed, and each once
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

    def add(self, own: _Keys, keys: np.ndarray, there: dict[Space, np.ndarray]) -> int:
        """Add as much of a chain as fits to a retention's keys. Returns how many leading keys.

        It takes what each group needs to resume after them, and earlier blocks that are `there`.
        """
        retained, distinct = self.tier.retained, _distinct(keys)
        blocks, size, new = np.zeros(len(keys) + 1), np.zeros(len(keys) + 1), {}
        for space, present in there.items():
            known = retained.hashes(space, own.get(space, _NO_KEYS))
            new[space] = distinct & ~_among(retained.hashes(space, keys), known)
            unpaid = new[space] & ~retained.has(space, keys)
            blocks += _taken(space, new[space], present)
            size += _taken(space, unpaid, present) * float(_size(space))
        tenant, shares = next(iter(there)).tenant, self.tier.shares
        room = min(
            RetainedKeys.MAX_BLOCKS * shares.equal_part(tenant) - self._blocks[tenant],
            RetainedKeys.MAX_BLOCKS - self._blocks.total(),
            MAX_KEYS - sum(map(len, own.values())),
        )
        parts = self._parts[tenant] + len(there.keys() - own.keys())
        room *= parts <= _MAX_PARTS * shares.equal_part(tenant)
        free = self.limit * shares.part(tenant) - self._bytes[tenant]
        count = int(np.flatnonzero((blocks <= max(room, 0)) & (size <= max(free, 0)))[-1])
        for space, present in there.items():
            wanted = present[:count].copy()
            wanted[kept(space, count)] = True
            if len(added := keys[:count][wanted & new[space][:count]]):
                self._parts[tenant] += space not in own
                own[space] = np.concatenate([own.get(space, _NO_KEYS), added])
                self._count(space, added, 1)
        return count

    def remove(self, own: _Keys) -> None:
        for space, keys in own.items():
            self._parts[space.tenant] -= 1
            self._count(space, keys, -1)

    def _count(self, space: Space, keys: np.ndarray, change: int) -> None:
        self._blocks[space.tenant] += change * len(keys)
        self._bytes[space.tenant] += self.tier.retained.count(space, keys, change) * _size(space)
        self.tier.mark_retained(space, keys)


@dataclass
class _Retention:
    keys: dict[_Share, _Keys] = field(default_factory=dict)
    until: float = 0.0  # on the event loop's clock
    timer: asyncio.TimerHandle | None = None  # None once it is due


class Retentions:
    """The live retentions, by model and id. When a share is full, the earlier ones keep it."""

    def __init__(self, tiers: Tiers) -> None:
        self._shares = [_Share(name, tier) for name, tier in tiers.items()]
        self._live: dict[_Name, _Retention] = {}
        self._counts = collections.Counter[str]()  # by tenant
        self._due = collections.deque[_Name]()
        _RETENTIONS.set_function(lambda: len(self._live))

    def live(self) -> collections.Counter[str]:
        """How many each tenant has."""
        return +self._counts

    def retained_bytes(self) -> dict[str, int]:
        """The size of the blocks that they name, by tier."""
        return {share.name: share.size for share in self._shares}

    async def retain(self, model: Model, keys: np.ndarray, id: str, ttl: float) -> int:
        """Begin a retention, or add to it. Returns the most leading keys that a tier took.

        A long chain goes in steps, and stops if its retention is ended between two.
        """
        name = model, checked_id(id)
        until = asyncio.get_running_loop().time() + checked_ttl(ttl)
        retention = self._live.get(name) or _Retention()
        counts = dict.fromkeys(self._shares, 0)
        allowed = MAX_RETENTIONS * self._shares[0].tier.shares.equal_part(tenant_of(model))
        admitted = name in self._live or self._counts[tenant_of(model)] < allowed
        most = min(len(keys), RetainedKeys.MAX_BLOCKS // len(model.groups)) if admitted else 0
        step = _STEP_BLOCKS // len(model.groups)
        for start in range(0, most or 1, step):
            if start:
                await asyncio.sleep(0)
                if self._live.get(name) is not retention or start not in counts.values():
                    break
            part = keys[start : min(start + step, most)]
            there = {space: self._there(space, part) for space in spaces_of(model)}
            for share in [share for share, count in counts.items() if count == start]:
                counts[share] += share.add(retention.keys.setdefault(share, {}), part, there)
            self._extend(name, retention, until)
        for share, count in counts.items():
            share.refused.inc(count < len(keys))
        return max(counts.values())

    def end(self, model: Model, id: str) -> None:
        if retention := self._live.pop((model, checked_id(id)), None):
            self._counts[tenant_of(model)] -= 1
            if retention.timer:
                retention.timer.cancel()
            for share, keys in retention.keys.items():
                share.remove(keys)

    async def clear(self, model_name: str | None, tenant: str | None = None) -> None:
        """End the retentions of a model and a tenant, where None is any."""
        for model, id in list(self._live):
            if model_name in (None, model.name) and tenant in (None, tenant_of(model)):
                self.end(model, id)
                await asyncio.sleep(0)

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
        if len(self._due) == 1:
            asyncio.get_running_loop().call_soon(self._end_due)

    def _end_due(self) -> None:
        """End one for each turn of the event loop, since thousands may share a deadline."""
        name = self._due.popleft()
        if name in self._live and not self._live[name].timer:
            self.end(*name)
        if self._due:
            asyncio.get_running_loop().call_soon(self._end_due)

    def _there(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """Which blocks some tier has. Where a group needs them all, it need not be asked."""
        if not kept(space, len(keys)).start:
            return np.ones(len(keys), np.bool_)
        return np.logical_or.reduce([share.tier.has_whole(space, keys) for share in self._shares])


def _size(space: Space) -> int:
    return -(-space.bytes_of(space.whole) // GRANULE) * GRANULE


def _among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """As `np.isin`, whose stable sort would stop the event loop several times as long."""
    known = np.sort(np.append(known, np.iinfo(np.int64).max))  # so that every search ends inside
    return known[np.searchsorted(known, hashes)] == hashes


def _distinct(keys: np.ndarray) -> np.ndarray:
    """For each key, whether it stands here for the first time."""
    first = first_occurrences(keys)
    distinct = np.zeros(len(keys), np.bool_)
    distinct[slice(None) if first is None else first] = True
    return distinct


def _taken(space: Space, counted: np.ndarray, there: np.ndarray) -> np.ndarray:
    """For each length of a chain from 0 on, how many `counted` blocks a retention of it takes."""
    every, absent = (np.append(0, np.cumsum(mask)) for mask in (counted, counted & ~there))
    width = len(there) - kept(space, len(there)).start
    return every - absent[np.maximum(np.arange(len(every)) - width, 0)]
