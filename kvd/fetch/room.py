"""Shares out the pool among pulls from a source that holds far more than fits."""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

import numpy as np

from kvd.fetch.availability import Availability
from kvd.geometry.model import Space
from kvd.geometry.shard import Wants, joined
from kvd.store import Leases, kept, resumable
from kvd.system import turns

_MIX = np.array([1, 3, 5, 7, 9], np.uint64) ** np.uint64(27)
_Claim = dict[Space, np.ndarray]  # a digest of each key whose block a pull is to fetch


class Room:
    """Keeps what pulls pin, and will lease, within their tenant's cap on leases.

    The rest is for puts. Blocks that several pulls want count once.
    """

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._claims: dict[object, _Claim] = {}
        self._claimed = Counter[str]()  # bytes, by tenant
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by tenant

    def is_shared(self, tenant: str) -> bool:
        """Whether leases or pulls hold any of a tenant's, or a pull is working out its claim."""
        held = self._claimed[tenant] or self._leases.leased_by(tenant)
        return bool(held) or self._turns[tenant].locked()

    @asynccontextmanager
    async def claim(
        self, wants: Wants, keys: np.ndarray, found: Mapping[Space, Availability]
    ) -> AsyncIterator[int]:
        """Claim room for the longest prefix of what was `found` that fits, and give its length."""
        tenant, name = next(iter(wants)).tenant, object()
        async with self._turns[tenant]:  # so that each claim knows of those before it
            others = [claim for claim in self._claims.values() if claim.keys() & wants.keys()]
            limit = self._leases.limit_of(tenant)
            free = max(limit - self._leases.leased_by(tenant) - self._claimed[tenant], 0)
            fit = partial(_fitting, wants, keys, found, others, free, limit)
            work = len(keys) * len(wants) + sum(len(d) for claim in others for d in claim.values())
            count, size, claim = await asyncio.to_thread(fit) if turns.is_long([work]) else fit()
            self._claims[name] = claim
            self._claimed[tenant] += size
        try:
            yield count
        finally:
            del self._claims[name]
            self._claimed[tenant] -= size


def _fitting(
    wants: Wants,
    keys: np.ndarray,
    found: Mapping[Space, Availability],
    others: list[_Claim],
    free: int,
    limit: int,
) -> tuple[int, int, _Claim]:
    """The longest prefix within `limit` that adds at most `free` bytes; those bytes; its claim."""
    whole = {space: availability.whole for space, availability in found.items()}
    sizes = {s: sum(s.bytes_of(want.region) for want in joined(wants[s])) for s in wants}
    digests = keys @ _MIX

    def is_claimed(space: Space) -> np.ndarray:
        claimed = [claim[space] for claim in others if space in claim]
        return np.isin(digests, np.concatenate([digests[:0], *claimed]))

    def cost(blocks: Mapping[Space, np.ndarray], count: int) -> int:
        return sum(sizes[s] * int(blocks[s][kept(s, count)].sum()) for s in wants)

    def too_many(most: int) -> bool:
        count = resumable(whole, most)
        return cost(new, count) > free or cost(whole, count) > limit

    new = {s: found[s].lacking & ~is_claimed(s) for s in wants}
    count = resumable(whole, len(keys))
    if too_many(count):
        count = resumable(whole, bisect_left(range(count), True, 1, key=too_many) - 1)
    claim = {s: digests[kept(s, count)][new[s][kept(s, count)]] for s in wants}
    return count, cost(new, count), claim
