"""Timed promises that blocks stay in the pool."""

import asyncio
import secrets
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from kvd.errors import InvalidRequest, PoolFull
from kvd.geometry.model import Model, Space, tenant_of
from kvd.geometry.shard import Wants
from kvd.store.eviction import Use
from kvd.store.holds import Hold
from kvd.store.index import charges, prefix
from kvd.store.index.keys import first_occurrences
from kvd.store.index.tables import GRANULE, granules
from kvd.store.store import Store

DEFAULT_TTL = 30.0
MAX_TTL = 86400.0
LEASE_ID_BYTES = 16
MAX_LEASES = 1 << 16

_Rows = dict[Space, np.ndarray]  # of all the keys of a request


@dataclass(eq=False)
class Lease:
    """A hold on the first `count` blocks of a chain; if `pending`, on those to come as well."""

    model: Model
    wants: Wants
    count: int
    ttl: float
    pending: bool
    holds: dict[Space, Hold]  # of the `prefix.kept` blocks
    id: bytes = field(default_factory=lambda: secrets.token_bytes(LEASE_ID_BYTES), repr=False)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Leases:
    """The live leases. They hold at most `limit` bytes, so a dead reader cannot fill the pool.

    A lease cannot be taken back, so it never borrows: a tenant has its share of the limit.
    """

    def __init__(self, store: Store, limit: int) -> None:
        self._store, self._index = store, store._index
        self._limit = limit
        self._index.tables.state["lease_limit"] = limit // GRANULE
        self._promises: dict[Space, dict[int, set[Hold]]] = {}  # by granules a block
        self._timers: dict[bytes, asyncio.TimerHandle] = {}
        self.live: dict[bytes, Lease] = {}
        self._counts: Counter[str] = Counter()  # by tenant
        self.expired = 0

    @property
    def leased_bytes(self) -> int:
        return int(self._index.tables.accounts["leased"].sum()) * GRANULE

    def leased_by(self, tenant: str) -> int:
        """The bytes that a tenant's leases hold."""
        return int(self._store.shares.account(tenant)["leased"]) * GRANULE

    def limit_of(self, tenant: str) -> int:
        """The most bytes that a tenant's leases may hold now."""
        shares = self._store.shares
        if not shares.is_shared:
            return self._limit
        quarantined = int(shares.account(tenant)["quarantined"]) * GRANULE
        return max(min(int(self._limit * shares.part(tenant)), shares.of(tenant) - quarantined), 0)

    def fit_to_shares(self) -> None:
        """End the newest leases of each tenant whose cap has shrunk below what they hold."""
        shares = self._store.shares
        for lease in reversed(list(self.live.values())):
            tenant = tenant_of(lease.model)
            if self.leased_by(tenant) > self._limit * shares.part(tenant):
                self.release(lease.id)

    def grant(
        self,
        model: Model,
        wants: Wants,
        keys: np.ndarray,
        ttl: float = DEFAULT_TTL,
        pending: bool = False,
        kind: Use = Use.LEASE,
        partial: bool = False,
    ) -> Lease:
        """Lease the blocks that a lookup counts; with `pending`, those of all the keys.

        If they do not fit under the cap, it raises PoolFull and changes nothing, or with `partial`
        leases as many as do.
        """
        if not 0 < ttl <= MAX_TTL:
            raise InvalidRequest(f"ttl is {ttl}; give seconds above 0 and up to {MAX_TTL:.0f}")
        store, tenant = self._store, tenant_of(model)
        limit = self.limit_of(tenant)
        found, rows = prefix.lookup(self._index, wants, keys)
        lease = Lease(model, wants, found, ttl, pending, {})
        total = self._total_with(lease, keys, rows)
        if self._counts[tenant] >= self._most_leases(tenant) or (total > limit and not partial):
            raise self._full(tenant, total)
        if total > limit:
            lease.count = self._most_that_fit(lease, keys, rows)
        growth = store.expect(wants, keys, found)
        try:
            for space in wants:
                if not self._hold(lease, space, keys, rows[space]):
                    raise self._full(tenant, total)
        except BaseException:
            self._let_go(lease)
            raise
        for hold in lease.holds.values():
            store.use(hold.rows, Use.HANDOFF if pending else kind, growth)
        self.live[lease.id] = lease
        self._counts[tenant] += 1
        self.renew(lease.id)
        return lease

    def renew(self, lease_id: bytes) -> bool:
        """Start a lease's time again. Returns False if it has ended."""
        if lease := self.live.get(lease_id):
            if timer := self._timers.get(lease_id):
                timer.cancel()
            loop = asyncio.get_running_loop()
            self._timers[lease_id] = loop.call_later(lease.ttl, self._expire, lease_id)
        return lease is not None

    def release(self, lease_id: bytes) -> None:
        if lease := self.live.pop(lease_id, None):
            self._timers.pop(lease_id).cancel()
            self._counts[tenant_of(lease.model)] -= 1
            self._let_go(lease)

    def _promise(self, lease: Lease, space: Space) -> int:
        """The granules that a lease expects each of its blocks to have."""
        if not lease.pending:
            return 0
        size = sum(space.bytes_of(want.region) for want in lease.wants[space])
        return granules(min(size, self._store.pool.capacity))

    def _total_with(self, lease: Lease, keys: np.ndarray, rows: _Rows) -> int:
        """The bytes that its tenant's leases would hold with this one."""
        more = 0
        for space in lease.wants:
            kept = prefix.kept(space, len(keys) if lease.pending else lease.count)
            first = first_occurrences(keys[kept])
            held = rows[space][kept] if first is None else rows[space][kept][first]
            more += charges.cost(self._index.tables, held, self._promise(lease, space))
        return self.leased_by(tenant_of(lease.model)) + more * GRANULE

    def _most_that_fit(self, lease: Lease, keys: np.ndarray, rows: _Rows) -> int:
        """The count at which the model can resume with the most blocks under the cap."""
        whole = {s: self._store.whole(s, rows[s], lease.wants[s]) for s in rows}

        def too_many(most: int) -> bool:
            shorter = replace(lease, count=prefix.resumable(whole, most))
            return self._total_with(shorter, keys, rows) > self.limit_of(tenant_of(lease.model))

        return prefix.resumable(whole, bisect_left(range(lease.count), True, 1, key=too_many) - 1)

    def _hold(self, lease: Lease, space: Space, keys: np.ndarray, rows: np.ndarray) -> bool:
        """Pin and charge a lease's blocks of one space. False if some key gets no row."""
        kept = prefix.kept(space, len(keys) if lease.pending else lease.count)
        if promise := self._promise(lease, space):
            hold = self._store.hold_or_create(space, keys[kept])
            self._promises.setdefault(space, {}).setdefault(promise, set()).add(hold)
        else:
            hold = self._store.hold(space, rows[kept])
        lease.holds[space] = hold
        charges.add(self._index.tables, hold.rows, 1, promise)
        return len(hold.rows) == len(rows[kept])

    def _let_go(self, lease: Lease) -> None:
        for space, hold in lease.holds.items():
            promise = self._promise(lease, space)
            charges.take_off(self._index.tables, hold.rows, promise)
            if promise:
                self._withdraw(hold, promise)
            hold.release()
        lease.ended.set()

    def _withdraw(self, hold: Hold, promise: int) -> None:
        """Forget a promise. Where it was a block's largest, the smaller ones count again."""
        tables, by_size = self._index.tables, self._promises[hold.space]
        by_size[promise].remove(hold)
        if not by_size[promise]:
            del by_size[promise]
        if not by_size:
            del self._promises[hold.space]
        bare = hold.rows[tables.blocks["promises"][hold.rows] == 0]
        for size, holds in by_size.items():
            if size < promise and tables.blocks["leases"][bare].any():
                rows = np.concatenate([other.rows for other in holds])
                charges.add(tables, rows[np.isin(rows, bare)], 0, size)

    def _expire(self, lease_id: bytes) -> None:
        self.expired += 1
        self.release(lease_id)

    def _most_leases(self, tenant: str) -> int:
        return int(MAX_LEASES * self._store.shares.equal_part(tenant))

    def _full(self, tenant: str, total: int) -> PoolFull:
        room = "pool_size"
        if self._store.shares.is_shared:
            room = f"the share of tenant {tenant}" if tenant else "what the tenants' shares leave"
        return PoolFull(
            f"{self._counts[tenant]} leases and this one would hold {total} bytes; the caps are "
            f"{self.limit_of(tenant)} bytes and {self._most_leases(tenant)} leases. Release leases "
            f"sooner, or raise lease_limit or {room}"
        )
