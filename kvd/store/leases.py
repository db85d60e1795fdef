"""Timed promises that blocks stay in the pool."""

import asyncio
import secrets
from dataclasses import dataclass, field

import numpy as np

from kvd.errors import InvalidRequest, PoolFull
from kvd.geometry.model import Model, Space
from kvd.geometry.shard import Wants
from kvd.native import compiled, i64
from kvd.store import blocks, eviction, prefix
from kvd.store.index import Hold, Store
from kvd.store.tables import GRANULE, Tables, granules

DEFAULT_TTL = 30.0
MAX_TTL = 86400.0
LEASE_ID_BYTES = 16
MAX_LEASES = 1 << 16


@dataclass(eq=False)
class Lease:
    model: Model
    wants: Wants
    count: int
    ttl: float
    pending: bool
    holds: dict[Space, Hold]  # of the `prefix.kept` blocks
    id: bytes = field(default_factory=lambda: secrets.token_bytes(LEASE_ID_BYTES), repr=False)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Leases:
    """Leased blocks take at most `limit` bytes, so that a dead reader cannot fill the pool."""

    def __init__(self, store: Store, limit: int) -> None:
        self._store = store
        self._limit = limit
        self._timers: dict[bytes, asyncio.TimerHandle] = {}
        self.live: dict[bytes, Lease] = {}
        self.expired = 0

    @property
    def leased_bytes(self) -> int:
        return int(self._store.tables.state[0]["leased"]) * GRANULE

    def grant(
        self,
        model: Model,
        wants: Wants,
        keys: np.ndarray,
        ttl: float = DEFAULT_TTL,
        pending: bool = False,
        kind: int = eviction.LEASE,
    ) -> Lease:
        """Lease the blocks that a lookup counts; with `pending`, those of all the keys."""
        if not 0 < ttl <= MAX_TTL:
            raise InvalidRequest(f"ttl is {ttl}; give seconds above 0 and up to {MAX_TTL:.0f}")
        store = self._store
        count, rows = prefix.lookup(store, wants, keys)
        growth = store.expect(wants, keys, count)
        lease = Lease(model, wants, count, ttl, pending, {})
        try:
            for space in wants:
                self._hold(lease, space, keys, rows[space])
            if self.leased_bytes > self._limit or len(self.live) >= MAX_LEASES:
                raise self._full()
        except BaseException:
            self._let_go(lease)
            raise
        for hold in lease.holds.values():
            store.use(hold.rows, eviction.HANDOFF if pending else kind, growth)
        self.live[lease.id] = lease
        self.renew(lease.id)
        return lease

    def renew(self, lease_id: bytes) -> bool:
        """False if the lease has ended."""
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

    def _hold(self, lease: Lease, space: Space, keys: np.ndarray, rows: np.ndarray) -> None:
        expected = 0
        if lease.pending:
            keys = keys[prefix.kept(space, len(keys))]
            hold = self._store.hold_or_create(space, keys)
            size = sum(space.bytes_of(want.region) for want in lease.wants[space])
            expected = granules(min(size, self._store.pool.capacity))
        else:
            hold = self._store.hold(space, rows[prefix.kept(space, lease.count)])
        lease.holds[space] = hold
        _charge(self._store.tables, hold.rows, expected)
        if lease.pending and len(hold.rows) < len(keys):
            raise self._full()

    def _let_go(self, lease: Lease) -> None:
        for hold in lease.holds.values():
            _discharge(self._store.tables, hold.rows)
            hold.release()
        lease.ended.set()

    def _expire(self, lease_id: bytes) -> None:
        self.expired += 1
        self.release(lease_id)

    def _full(self) -> PoolFull:
        return PoolFull(
            f"{len(self.live)} leases and this one would hold {self.leased_bytes} bytes; the caps "
            f"are {self._limit} bytes and {MAX_LEASES} leases. Release leases sooner, or raise "
            "lease_limit or pool_size"
        )


@compiled
def _charge(t: Tables, rows: np.ndarray, expected: int) -> None:
    """A block counts once, however many leases it has: as stored, or as it is expected to be."""
    for block in rows:
        if block:
            row = t.blocks[block]
            row.leases += 1
            charge = max(i64(row.charge), expected, blocks.stored_size(t, block))
            t.state[0].leased += charge - i64(row.charge)
            row.charge = charge


@compiled
def _discharge(t: Tables, rows: np.ndarray) -> None:
    for block in rows:
        if block:
            row = t.blocks[block]
            row.leases -= 1
            if not row.leases:
                t.state[0].leased -= i64(row.charge)
                row.charge = 0
