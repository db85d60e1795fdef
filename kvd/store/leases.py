"""Timed promises that blocks stay in the pool."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass, field, replace

import numpy as np

from kvd.errors import InvalidRequest, PoolFull
from kvd.geometry.model import Model, Space, tenant_of
from kvd.geometry.shard import Wants
from kvd.store.eviction import Use
from kvd.store.holds import Hold
from kvd.store.index import blocks, charges, prefix
from kvd.store.index.keys import earlier_places
from kvd.store.index.tables import GRANULE, granules
from kvd.store.store import Store
from kvd.system import turns

DEFAULT_TTL = 30.0
MAX_TTL = 86400.0
LEASE_ID_BYTES = 16
MAX_LEASES = 1 << 16


class _Changed(Exception):
    """During a grant, a block has gone, or others have taken the room."""


class _Unnamed(Exception):
    """A pending lease has a space that the catalog lacks."""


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

    @property
    def is_long(self) -> bool:
        return turns.is_long(len(hold.rows) for hold in self.holds.values())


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
        # Those that hold blocks but are not live, since they are being granted or ended in steps.
        self._coming: dict[Lease, turns.Steps[None]] = {}
        self._going: dict[Lease, turns.Steps[None]] = {}
        self._counts: Counter[str] = Counter()  # by tenant
        # By a model's name and tenant: its live leases, and their blocks.
        self.by_model: dict[tuple[str, str], tuple[int, int]] = {}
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

        def is_over(lease: Lease) -> bool:
            tenant = tenant_of(lease.model)
            return self.leased_by(tenant) > self._limit * self._store.shares.part(tenant)

        for lease in filter(is_over, list(self._going)):
            turns.at_once(self._going[lease])
        for lease in filter(is_over, reversed(list(self._coming))):
            self._coming[lease].close()
            turns.at_once(self._ending(lease))
        for lease in filter(is_over, reversed(list(self.live.values()))):
            self.release(lease.id)

    async def grant(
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
        chain = prefix.Chain(self._index, wants, keys)
        while True:
            lease = Lease(model, wants, 0, ttl, pending, {})
            steps = self._granting(lease, chain, Use.HANDOFF if pending else kind, partial)
            self._coming[lease] = steps
            try:
                await turns.in_turns(steps, chain.is_long)
                if lease.ended.is_set():  # its share has shrunk
                    raise _Changed
                del self._coming[lease]
                return lease
            except _Unnamed:
                await self._abandon(lease)
                async with self._index.catalog.naming(list(wants)):
                    return await self.grant(model, wants, keys, ttl, pending, kind, partial)
            except _Changed:
                await self._abandon(lease)
                chain.is_long = False  # at once, since it could lose each race
            except BaseException:
                await self._abandon(lease)
                raise

    def renew(self, lease_id: bytes) -> bool:
        """Start a lease's time again. Returns False if it has ended."""
        if lease := self.live.get(lease_id):
            if timer := self._timers.get(lease_id):
                timer.cancel()
            loop = asyncio.get_running_loop()
            self._timers[lease_id] = loop.call_later(lease.ttl, self._expire, lease_id)
        return lease is not None

    def release(self, lease_id: bytes) -> None:
        """End a lease, and let go of its blocks at once."""
        if lease := self.live.get(lease_id):
            turns.at_once(self._ending(lease))

    async def release_in_turns(self, lease_id: bytes) -> None:
        """As `release`, but a long lease lets go step by step, even if this is cancelled."""
        if lease := self.live.get(lease_id):
            await self._abandon(lease)

    def _abandon(self, lease: Lease) -> Awaitable[None]:
        def ending() -> turns.Steps[None]:
            try:
                yield from self._ending(lease)
            finally:
                del self._going[lease]

        self._coming.pop(lease, None)
        self._going[lease] = ending()
        return turns.to_the_end(self._going[lease], lease.is_long)

    def _granting(
        self, lease: Lease, chain: prefix.Chain, kind: Use, partial: bool
    ) -> turns.Steps[None]:
        store, tenant = self._store, tenant_of(lease.model)
        lease.count = found = yield from chain.search()
        earlier = yield from earlier_places(chain.keys)
        total = yield from self._total_with(lease, chain, earlier)
        if total > self.limit_of(tenant) and partial:
            lease.count = yield from self._most_that_fit(lease, chain, earlier)
        elif total > self.limit_of(tenant):
            raise self._full(tenant, total)
        if self._counts[tenant] >= self._most_leases(tenant):
            raise self._full(tenant, total)
        if lease.pending and not all(map(self._index.catalog.find, lease.wants)):
            raise _Unnamed
        growth = store.expect(lease.wants, chain.keys, found)
        for space in lease.wants:
            if not (yield from self._holding(lease, space, chain)):
                raise self._full(tenant, total)
        for hold in lease.holds.values():
            yield from store.using(hold.rows.__getitem__, slice(0, len(hold.rows)), kind, growth)
        if chain.is_long and (
            self._counts[tenant] >= self._most_leases(tenant) or self._is_over_cap(lease)
        ):
            raise _Changed
        self.live[lease.id] = lease
        self._count(lease, 1)
        self.renew(lease.id)

    def _promise(self, lease: Lease, space: Space) -> int:
        """The granules that a lease expects each of its blocks to have."""
        if not lease.pending:
            return 0
        size = sum(space.bytes_of(want.region) for want in lease.wants[space])
        return granules(min(size, self._store.pool.capacity))

    def _total_with(
        self, lease: Lease, chain: prefix.Chain, earlier: np.ndarray
    ) -> turns.Steps[int]:
        """The bytes that its tenant's leases would hold with this one."""
        tenant = tenant_of(lease.model)
        before, more = self.leased_by(tenant), 0
        for space in lease.wants:
            kept = prefix.kept(space, len(chain.keys) if lease.pending else lease.count)
            for span in turns.spans(kept.start, kept.stop):
                held = chain.rows[space][span][earlier[span] < kept.start]
                more += charges.cost(self._index.tables, held, self._promise(lease, space))
                yield
        # What others have leased meanwhile may be among `more`. The grant's steps check the cap.
        return min(before, self.leased_by(tenant)) + more * GRANULE

    def _most_that_fit(
        self, lease: Lease, chain: prefix.Chain, earlier: np.ndarray
    ) -> turns.Steps[int]:
        """The count at which the model can resume with the most blocks under the cap."""
        best, fits, too_many = 0, 0, lease.count
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            count = yield from prefix.resuming(chain.whole, middle)
            total = yield from self._total_with(replace(lease, count=count), chain, earlier)
            if total > self.limit_of(tenant_of(lease.model)):
                too_many = middle
            else:
                best, fits = count, middle
        return best

    def _holding(self, lease: Lease, space: Space, chain: prefix.Chain) -> turns.Steps[bool]:
        """Pin and charge a lease's blocks of one space. False if some key gets no row."""
        store, promise = self._store, self._promise(lease, space)
        kept = prefix.kept(space, len(chain.keys) if lease.pending else lease.count)
        held = np.zeros(kept.stop - kept.start, np.int64)
        hold = lease.holds[space] = store.hold(space, held[:0])
        if promise:
            self._promises.setdefault(space, {}).setdefault(promise, set()).add(hold)
        for span in turns.spans(kept.start, kept.stop):
            start = len(hold.rows)
            if promise:
                rows = self._index.pin_or_create(space, chain.keys[span])
                store._events.announce()
            else:
                blocks.pin(self._index.tables, rows := chain.rows_now(space, span))
            hold.rows = held[: start + len(rows)]
            hold.rows[start:] = rows
            charges.add(self._index.tables, rows, 1, promise)
            if len(rows) < span.stop - span.start:
                return False
            # To get rows for one group's promised blocks can evict the blocks of the next.
            if (chain.is_long or promise) and (counted := lease.count - span.start) > 0:
                whole = store.whole(space, rows[:counted], lease.wants[space])
                if (chain.whole[space][span][:counted] & ~whole).any():
                    raise _Changed
            if chain.is_long and self._is_over_cap(lease):
                raise _Changed
            yield
        return True

    def _count(self, lease: Lease, change: int) -> None:
        owner = lease.model.name, tenant_of(lease.model)
        self._counts[owner[1]] += change
        count, size = self.by_model.pop(owner, (0, 0))
        if count + change:
            own = sum(len(hold.rows) for hold in lease.holds.values())
            self.by_model[owner] = count + change, size + change * own

    def _is_over_cap(self, lease: Lease) -> bool:
        tenant = tenant_of(lease.model)
        return self.leased_by(tenant) > self.limit_of(tenant)

    def _ending(self, lease: Lease) -> turns.Steps[None]:
        """End a lease, or a grant that has failed. The blocks that came last go first."""
        if lease.ended.is_set():
            return
        if self.live.pop(lease.id, None):
            self._timers.pop(lease.id).cancel()
            self._count(lease, -1)
        lease.ended.set()
        for space, hold in reversed(lease.holds.items()):
            promise = self._promise(lease, space)
            for span in reversed(turns.spans(0, len(hold.rows))):
                charges.take_off(self._index.tables, hold.rows[span], promise)
                if promise:
                    self._restore_smaller(space, hold.rows[span], promise)
                hold.shorten(span.start)
                yield
            if promise:
                self._forget_promise(hold, promise)
            hold.release()

    def _restore_smaller(self, space: Space, rows: np.ndarray, promise: int) -> None:
        """Where a promise that has been taken off was a block's largest, the others count again."""
        tables = self._index.tables
        bare = rows[tables.blocks["promises"][rows] == 0]
        for size, holds in self._promises[space].items():
            if size < promise and tables.blocks["leases"][bare].any():
                others = np.concatenate([other.rows for other in holds])
                charges.add(tables, others[np.isin(others, bare)], 0, size)

    def _forget_promise(self, hold: Hold, promise: int) -> None:
        by_size = self._promises[hold.space]
        by_size[promise].remove(hold)
        if not by_size[promise]:
            del by_size[promise]
        if not by_size:
            del self._promises[hold.space]

    def _expire(self, lease_id: bytes) -> None:
        self.expired += 1
        self._abandon(self.live[lease_id])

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
