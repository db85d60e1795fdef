"""The parts of a daemon, put together."""

import time

from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.config.settings import Settings
from kvd.daemon.numa import Placement
from kvd.daemon.observe import metrics
from kvd.daemon.retention import Retentions
from kvd.daemon.watch.calls import WatchCalls
from kvd.daemon.workers.attachment import Attachment
from kvd.daemon.workers.memory import Memories
from kvd.daemon.workers.transfers import Transfers
from kvd.peer.cluster import Cluster
from kvd.store import Leases, Store, Writers


class Node:
    def __init__(self, settings: Settings, store: Store, placement: Placement) -> None:
        self.started = time.monotonic()
        self.store = store
        self.writers = Writers(store)
        self.lease_limit = int(store.pool.capacity * settings.lease_limit)
        self.leases = Leases(store, self.lease_limit)
        self.cpu = CpuMover(settings.copy_threads, placement.pin_thread)
        self.memories = Memories(settings, store.pool, self.cpu)
        self.transfers = Transfers(store, self.writers, settings.host_layout)
        self.cluster = Cluster(settings, store, self.writers, self.leases, metrics.transferred)
        self.watching = WatchCalls({"pool": store})
        self.retentions = Retentions(store)

    def new_attachment(self, pid: int, uid: int) -> Attachment:
        return Attachment(pid, uid, self.memories, self.transfers)
