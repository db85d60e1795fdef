"""Chooses the sources of each pull: those behind its tickets, or the disk and other nodes."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from kvd.daemon.observe import metrics
from kvd.daemon.observe.hits.origins import Before, tiers_of
from kvd.errors import PoolFull, PullFailed
from kvd.fetch.availability import Availability, availability_of
from kvd.fetch.fetcher import Fetcher
from kvd.fetch.filling import may_read_locally
from kvd.fetch.inventory import inventory_in_steps, take_inventory
from kvd.fetch.pins import Pins
from kvd.fetch.pull import Pull
from kvd.fetch.removal import Removal
from kvd.fetch.room import Room
from kvd.fetch.source import LocalTier, Source
from kvd.geometry.model import Model, Space, tenant_of
from kvd.geometry.shard import Wants, joined
from kvd.peer.cluster import Cluster
from kvd.store import Lease, Leases, Store, Use, kept, resumable


class Pulled(NamedTuple):
    lease: Lease
    crowded: bool = False  # the disk has more, for which other leases left no room
    tiers: bytes = b""  # as in the protocol's Explanation


class _Attempt(NamedTuple):
    reads_disk: bool
    was_let_down: bool  # by the disk
    was_cut: bool  # for lack of room
    shares_room: bool  # with other leases or pulls
    before: Before | None = None  # if it fetched


class Pulls:
    """The node's pulls. Each ends with a lease on the prefix that is then in the pool."""

    def __init__(
        self,
        store: Store,
        leases: Leases,
        fetcher: Fetcher,
        room: Room,
        cluster: Cluster,
        disk: LocalTier | None,
    ) -> None:
        self._store = store
        self._leases = leases
        self._fetcher = fetcher
        self._room = room
        self._cluster = cluster
        self._disk = disk
        self.pulled: LRUCache[tuple[str, str], int] = LRUCache(256)  # bytes, by tenant and peer
        self._running: set[Pull] = set()
        self._removals: set[Removal] = set()

    async def with_tickets(
        self, model: Model, wants: Wants, keys: np.ndarray, tickets: Sequence[str]
    ) -> Lease:
        """Pull from the tickets' nodes. A source that fails is an error."""
        sources = self._cluster.sources_behind(tickets, tenant_of(model))
        async with self._pull(model, wants, keys, sources) as pull:
            await pull.wait_for_all_offers()
            await self._fetch(pull, tenant_of(model))
            return await self._leases.grant(model, wants, keys, kind=Use.HANDOFF)

    async def from_anywhere(self, model: Model, wants: Wants, keys: np.ndarray) -> Pulled:
        """Pull from the disk and the nodes that the directory names. A failure only costs hits."""
        has_sources = self._disk or self._cluster.has_directory
        if not has_sources or await self._store.prefix_length(wants, keys) == len(keys):
            return Pulled(await self._leases.grant(model, wants, keys, partial=True))
        async with AsyncExitStack() as pins:
            first = attempt = await self._attempt(model, wants, keys, pins)
            if attempt.was_let_down:
                # By now the disk offers only what is sound, and the directory may know the rest.
                await pins.aclose()
                attempt = await self._attempt(model, wants, keys, pins)
            # What was read but not leased gets its tier now: the next try will find it in the pool.
            found = await self._store.prefix_length(wants, keys) if attempt.reads_disk else 0
            lease = await self._leases.grant(model, wants, keys, partial=True)
            found = max(found, lease.count)
            is_short = attempt.was_cut or lease.count < found
            tiers = tiers_of([first.before, attempt.before], found)
            return Pulled(lease, is_short and attempt.shares_room, tiers)

    @contextmanager
    def removing(self, removal: Removal) -> Iterator[None]:
        """Keep the pulls that run now, or start meanwhile, from bringing these blocks back."""
        for pull in self._running:
            pull.leave_out(removal)
        self._removals.add(removal)
        try:
            yield
        finally:
            self._removals.remove(removal)

    async def _attempt(
        self, model: Model, wants: Wants, keys: np.ndarray, pins: AsyncExitStack
    ) -> _Attempt:
        """Fetch what is to be had. It stays pinned until `pins` closes."""
        await self._store.shares.give_way(tenant_of(model))
        disk = self._disk if self._disk and may_read_locally(self._store) else None
        with Pins(self._store) as seen:
            found = {s: await self._on_this_node(s, wants, keys, disk, seen) for s in wants}
        whole = {space: availability.whole for space, availability in found.items()}
        count = fits = resumable(whole, len(keys))
        shares_room = self._room.is_shared(tenant_of(model))
        if any(found[space].lacking[kept(space, count)].any() for space in wants):
            fits = await pins.enter_async_context(self._room.claim(wants, keys, found))
        peers = []
        if fits < count:
            keys = keys[:fits]
        else:
            begun = {space: availability.length > 0 for space, availability in found.items()}
            peers = await self._cluster.hinted_sources(keys, whole, begun)
        # With other nodes' help, blocks past the prefix and parts of blocks are of use too.
        is_useful = peers or any(found[s].lacking[kept(s, fits)].any() for s in wants)
        local = [disk.source()] if disk and is_useful else []
        if not (local or peers):
            return _Attempt(False, False, fits < count, shares_room)
        pull = await pins.enter_async_context(self._pull(model, wants, keys, [*local, *peers]))
        with suppress(PullFailed, PoolFull):
            await pull.wait_for_some_offers(self._cluster.hint_timeout)
            await self._fetch(pull, tenant_of(model))
        for peer in peers:
            if failure := pull.failure_of(peer):
                self._cluster.note_failure(peer, failure)
        was_let_down = any(map(pull.was_let_down_by, local))
        before = Before(found, bool(peers))
        return _Attempt(bool(local), was_let_down, fits < count, shares_room, before)

    async def _on_this_node(
        self, space: Space, wants: Wants, keys: np.ndarray, disk: LocalTier | None, pins: Pins
    ) -> Availability:
        hold = await pins.hold_found(space, keys)
        in_pool = await take_inventory(self._store, space, hold.rows)
        on_disk = [await inventory_in_steps(disk.inventory, space, keys)] if disk else []
        return await availability_of(space, joined(wants[space]), in_pool, on_disk)

    @asynccontextmanager
    async def _pull(
        self, model: Model, wants: Wants, keys: np.ndarray, sources: Sequence[Source]
    ) -> AsyncIterator[Pull]:
        pull = Pull(self._store, model, wants, keys, sources)
        for removal in self._removals:
            pull.leave_out(removal)
        self._running.add(pull)
        try:
            async with pull:
                yield pull
        finally:
            self._running.remove(pull)

    async def _fetch(self, pull: Pull, tenant: str) -> None:
        started = time.perf_counter()
        try:
            await pull.fetch(self._fetcher)
        finally:
            moved: Counter[str] = Counter()
            for source, size in pull.moved.items():
                moved["disk" if source.is_local else "nixl"] += size
                if not source.is_local:
                    whence = tenant, source.name
                    self.pulled[whence] = self.pulled.get(whence, 0) + size
            for path, size in moved.items():
                metrics.transferred("pull", path, size, time.perf_counter() - started)
