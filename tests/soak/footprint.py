"""What a daemon holds, to compare before and after."""

import os
from pathlib import Path
from typing import NamedTuple


class Footprint(NamedTuple):
    descriptors: int
    threads: int
    heap_mib: int
    worker_mappings: int

    def is_back_at(self, start):
        # gRPC and the loop's executor keep a few idle threads, and caches of plans fill up.
        return (
            self.descriptors <= start.descriptors
            and self.threads <= start.threads + 4
            and self.heap_mib <= start.heap_mib + 64
            and not self.worker_mappings
        )


def footprint_of(daemon):
    process = Path(f"/proc/{daemon.process.pid}")
    heap = int((process / "status").read_text().partition("RssAnon:")[2].split()[0])
    return Footprint(
        len(os.listdir(process / "fd")),
        len(os.listdir(process / "task")),
        heap >> 10,
        (process / "maps").read_text().count("kvd-pages"),
    )


def is_idle(daemon):
    status = daemon.status()
    pool = status.pool
    assert pool.capacity_bytes == (
        pool.free_bytes + pool.stored_bytes + pool.reserved_bytes + pool.quarantined_bytes
    )
    busy = pool.reserved_bytes or pool.quarantined_bytes or pool.leased_bytes
    return not (busy or status.workers or status.leases)
