"""Timed promises that blocks stay in the pool."""

import asyncio
import secrets
from bisect import bisect_left
from dataclasses import dataclass, field, replace

import numpy as np

from kvd.errors import InvalidRequest, PoolFull
from kvd.geometry.model import Model, Space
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
    """The live leases. They hold at most `limit` bytes, so a dead reader cannot fill the pool."""

    def __init__(self, store: Store, limit: int) -> None:
        self._store, self._index = store, store._index
        self._limit = limit
        self._index.tables.state["lease_limit"] = limit // GRANULE
        self._promises: dict[Space, dict[int, set[Hold]]] = {}  # by granules a block
        self._timers: dict[bytes, asyncio.TimerHandle] = {}
        self.live: dict[bytes, Lease] = {}
        self.expired = 0

    @property
    def leased_bytes(self) -> int:
        return int(self._index.tables.state[0]["leased"]) * GRANULE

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
        store = self._store
        found, rows = prefix.lookup(self._index, wants, keys)
        lease = Lease(model, wants, found, ttl, pending, {})
        total = self._total_with(lease, keys, rows)
        if len(self.live) >= MAX_LEASES or (total > self._limit and not partial):
            raise self._full(total)
        if total > self._limit:
            lease.count = self._most_that_fit(lease, keys, rows)
        growth = store.expect(wants, keys, found)
        try:
            for space in wants:
                if not self._hold(lease, space, keys, rows[space]):
                    raise self._full(total)
        except BaseException:
            self._let_go(lease)
            raise
        for hold in lease.holds.values():
            store.use(hold.rows, Use.HANDOFF if pending else kind, growth)
        self.live[lease.id] = lease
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
            self._let_go(lease)

    def _promise(self, lease: Lease, space: Space) -> int:
        """The granules that a lease expects each of its blocks to have."""
        if not lease.pending:
            return 0
        size = sum(space.bytes_of(want.region) for want in lease.wants[space])
        return granules(min(size, self._store.pool.capacity))

    def _total_with(self, lease: Lease, keys: np.ndarray, rows: _Rows) -> int:
        """The bytes that all leases would hold with this one."""
        more = 0
        for space in lease.wants:
            kept = prefix.kept(space, len(keys) if lease.pending else lease.count)
            first = first_occurrences(keys[kept])
            held = rows[space][kept] if first is None else rows[space][kept][first]
            more += charges.cost(self._index.tables, held, self._promise(lease, space))
        return self.leased_bytes + more * GRANULE

    def _most_that_fit(self, lease: Lease, keys: np.ndarray, rows: _Rows) -> int:
        """The count at which the model can resume with the most blocks under the cap."""
        whole = {s: self._store.whole(s, rows[s], lease.wants[s]) for s in rows}

        def too_many(most: int) -> bool:
            shorter = replace(lease, count=prefix.resumable(whole, most))
            return self._total_with(shorter, keys, rows) > self._limit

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

    def _full(self, total: int) -> PoolFull:
        return PoolFull(
            f"{len(self.live)} leases and this one would hold {total} bytes; the caps are "
            f"{self._limit} bytes and {MAX_LEASES} leases. Release leases sooner, or raise "
            "lease_limit or pool_size"
        )
