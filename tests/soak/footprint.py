"""What a daemon holds, over time, and to compare before and after."""

import itertools
import os
import statistics
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import kvd
from tests.daemons import wait_until
from tests.peer.nodes import Blocks

EXECUTOR_THREADS = min(32, os.cpu_count() + 4)  # at most
# By how much a figure's median may rise from the run's third quarter to its last.
LEVEL = {"heap_mib": 2, "threads": 2, "descriptors": 8}
SECONDS_TO_JUDGE = 1800  # before that, bounded caches are still filling


class Footprint(NamedTuple):
    descriptors: int
    threads: int
    heap_mib: int
    worker_mappings: int
    # Among `threads`, those of pools that grow on demand.
    executor_threads: int  # the event loop's, which stay
    transfer_threads: int  # of direct transfers, which end

    @property
    def fixed_threads(self):
        return self.threads - self.executor_threads - self.transfer_threads

    def is_back_at(self, start):
        """Whether a daemon at rest holds what it held then, but for caches that have filled."""
        return (
            self.descriptors <= start.descriptors
            and self.fixed_threads <= start.fixed_threads
            and self.executor_threads <= EXECUTOR_THREADS
            and not self.transfer_threads
            and self.heap_mib <= start.heap_mib + 64
            and not self.worker_mappings
        )


def footprint_of(daemon):
    process = Path(f"/proc/{daemon.process.pid}")
    heap = int((process / "status").read_text().partition("RssAnon:")[2].split()[0])
    names = Counter()
    for task in (process / "task").iterdir():
        with suppress(OSError):  # it has just ended
            names[(task / "comm").read_text().strip()] += 1
    return Footprint(
        daemon.descriptors,
        names.total(),
        heap >> 10,
        (process / "maps").read_text().count("kvd-pages"),
        names["executor"],
        names["direct-send"] + names["direct-receive"],
    )


class History:
    """A daemon's footprint over a run. It prints a line for each twentieth."""

    def __init__(self, daemon, seconds):
        self.daemon, self.seconds = daemon, seconds
        self.started, self.samples, self.printed = time.monotonic(), [], 0
        print(f"{'seconds':>12}", *(f"{name:>12}" for name in LEVEL), flush=True)

    def sample(self):
        elapsed, footprint = time.monotonic() - self.started, footprint_of(self.daemon)
        self.samples.append((elapsed / self.seconds, footprint))
        if elapsed >= self.printed * self.seconds / 20:
            self.printed = int(20 * elapsed / self.seconds) + 1
            print(f"{elapsed:12.0f}", *(f"{getattr(footprint, n):12}" for n in LEVEL), flush=True)

    def verdicts(self):
        """For each figure, whether it levels off, and its median in each quarter of the run."""
        quarters = [[f for at, f in self.samples if min(int(4 * at), 3) == n] for n in range(4)]
        verdicts = {}
        for name, most in LEVEL.items() if all(quarters) else ():
            medians = [statistics.median_low(getattr(f, name) for f in part) for part in quarters]
            verdict = "GROWS" if self.seconds >= SECONDS_TO_JUDGE else "still rising; run longer"
            verdict = "levels off" if medians[3] - medians[2] <= most else verdict
            verdicts[name] = f"{verdict} {medians}"
        return verdicts


def settle(daemons, directory):
    """Brings the daemons to a state that does not depend on which of them happened to meet.

    Each is then idle, linked both ways to every other, and on one connection to the directory.
    """

    def pulled(source, reader):
        blocks = Blocks(2)
        with suppress(kvd.PullFailed, kvd.Unavailable):
            source.put(blocks)
            with source.client.lease(blocks.model, blocks.keys, ttl=60) as lease:
                assert reader.fetches(blocks, lease.ticket), "wrong bytes"
                return True

    def all_met():
        # A failed pull retires the reader's agent, and its links with it.
        return all(pulled(*pair) for pair in itertools.permutations(daemons, 2))

    def all_idle():
        return all(map(is_idle, daemons))

    def all_drives_up():
        statuses = [daemon.status() for daemon in daemons]
        return not any(s.disk_loading or any(d.problem for d in s.drives) for s in statuses)

    time.sleep(2)  # a drive's files are checked each second
    wait_until(all_drives_up, "the drives to recover")
    wait_until(all_idle, "leases and quarantines to end", timeout=90)
    wait_until(all_met, "a pull between each two daemons")
    # Lookups that overlap each take a connection, which is kept until the directory fails.
    directory.kill()
    wait_until(lambda: not any(d.metric("kvd_directory_up") for d in daemons), "an outage")
    directory.start()
    wait_until(lambda: all(d.metric("kvd_directory_up") for d in daemons), "the check-ins")
    wait_until(all_idle, "the last leases to end")


def is_idle(daemon):
    status = daemon.status()
    pool = status.pool
    assert pool.capacity_bytes == (
        pool.free_bytes + pool.stored_bytes + pool.reserved_bytes + pool.quarantined_bytes
    )
    busy = pool.reserved_bytes or pool.quarantined_bytes or pool.leased_bytes
    return not (busy or status.workers or status.leases)
