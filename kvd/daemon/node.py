"""The parts of a daemon, put together."""

import time
from collections.abc import Mapping

from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.config.settings import Settings
from kvd.daemon.config.tenants import Tenant, shares_of
from kvd.daemon.disk import new_disk
from kvd.daemon.numa import Placement
from kvd.daemon.observe.hits.ledger import Ledger
from kvd.daemon.pulls import Pulls
from kvd.daemon.removals import Removals
from kvd.daemon.retention import Retentions, limit_of
from kvd.daemon.tiers import Tiers
from kvd.daemon.watch.calls import WatchCalls
from kvd.daemon.workers.attachment import Attachment
from kvd.daemon.workers.memory import Memories
from kvd.daemon.workers.transfers import Transfers
from kvd.fetch.fetcher import Fetcher
from kvd.fetch.room import Room
from kvd.fetch.staging import Staging
from kvd.peer.clearing.stamps import Scope
from kvd.peer.cluster import Cluster
from kvd.store import Leases, Store, Writers


class Node:
    def __init__(self, settings: Settings, store: Store, placement: Placement) -> None:
        self.started = time.monotonic()
        self.store = store
        self.tenants = settings.tenants
        self.writers = Writers(store)
        self.lease_limit = int(store.pool.capacity * settings.lease_limit)
        self.leases = Leases(store, self.lease_limit)
        self.cpu = CpuMover(settings.copy_threads, placement.pin_thread)
        self.memories = Memories(settings, store.pool, self.cpu)
        self.transfers = Transfers(store, self.writers, settings.host_layout)
        self.disk = disk = new_disk(settings, store)
        tiers: Tiers = {"pool": store, "disk": disk} if disk else {"pool": store}
        self.watching = WatchCalls(tiers)
        self.hits = Ledger(store, disk, settings.tenants)
        self.retentions = Retentions(tiers)
        self.change_tenants(settings.tenants)
        staging = Staging(store, self.writers, disk.source) if disk else None
        self.cluster = Cluster(settings, store, self.leases, disk, staging, self.clear)
        fetcher = Fetcher(store, self.writers, settings.peer_max_pulls)
        room = Room(self.leases)
        self.pulls = Pulls(store, self.leases, fetcher, room, self.cluster, disk)
        self.removals = Removals(store, disk, self.pulls, self.cluster.screen)

    async def clear(self, scope: Scope) -> tuple[int, int]:
        """Clear this node. Returns how many blocks the pool had, and the disk."""
        counts = await self.removals.clear(scope.model, scope.tenant)
        await self.retentions.clear(scope.model, scope.tenant)
        return counts

    def change_tenants(self, tenants: Mapping[str, Tenant]) -> None:
        """Take the same tenants with other shares. They have the same fractions of the disk."""
        self.tenants, store, disk = tenants, self.store, self.disk
        shares = shares_of(tenants, store.capacity)
        store.shares.set(shares)
        store.limit_retention(limit_of(store))
        self.leases.fit_to_shares()
        if disk:
            disk.shares.set({t: n * disk.capacity // store.capacity for t, n in shares.items()})

    def new_attachment(self, pid: int, uid: int, tenant: str) -> Attachment:
        return Attachment(pid, uid, tenant, self.memories, self.transfers)
