"""Starts the cluster, harms it at random, and checks what is left."""

import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress

from tests.daemons import wait_until
from tests.end_to_end.tenants.helpers import Host
from tests.peer.directory.servers import Server
from tests.peer.nodes import Blocks
from tests.soak.drives import check_size, harm_drive, make_drives
from tests.soak.footprint import History, footprint_of, settle
from tests.soak.watchers import Watcher
from tests.soak.worker import COUNTS, HUNG_SECONDS, MODELS, TENANTS, work

DAEMONS, WORKERS = 3, 3
SHARES = {"red": "30%", "blue": "30%", "quiet": "10%"}  # the quiet one puts once


class Workers:
    def __init__(self, rng, sockets):
        self.rng, self.sockets = rng, sockets
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["tests.soak.worker", "kvd.client"])
        # No locks: a process may be killed while it holds one.
        self.stop = self.context.Value("b", 0, lock=False)
        self.tallies = [self.context.Array("q", len(COUNTS), lock=False) for _ in range(WORKERS)]
        self.processes = []

    def start(self):
        self.stop.value = 0
        self.processes = [self._spawn(index) for index in range(WORKERS)]

    def check(self):
        assert all(p.is_alive() for p in self.processes), "a worker failed; see its traceback"

    def replace(self, index):
        self.processes[index].kill()
        self.processes[index].join()
        assert self.processes[index].exitcode == -signal.SIGKILL, "a worker failed"
        self.processes[index] = self._spawn(index)

    def finish(self):
        self.stop.value = 1
        for process in self.processes:
            process.join(HUNG_SECONDS + 10)
            assert process.exitcode == 0, "a worker failed, or hangs"

    def kill(self):
        for process in self.processes:
            process.kill()

    def counts(self):
        return {name: sum(t[i] for t in self.tallies) for i, name in enumerate(COUNTS)}

    def _spawn(self, index):
        arguments = self.rng.getrandbits(32), self.sockets, self.stop, self.tallies[index]
        process = self.context.Process(target=work, args=arguments, daemon=True)
        process.start()
        return process


def harm(rng, daemons, directory, workers):
    """One fault. The first daemon is never restarted, so that its leaks would add up."""
    victim = rng.choice(["worker", "daemon", "daemon", "directory", "drive", "drive"])
    if victim == "drive":
        return harm_drive(rng, rng.choice(daemons))
    fault, index = rng.choice(["pause", "kill", "kill", "stop"]), rng.randrange(WORKERS)
    if fault == "pause":
        owner = rng.choice(daemons) if victim == "daemon" else directory
        pid = (workers.processes[index] if victim == "worker" else owner.process).pid
        os.kill(pid, signal.SIGSTOP)
        time.sleep(rng.uniform(0.1, 2.5))
        os.kill(pid, signal.SIGCONT)
    elif victim == "worker":
        workers.replace(index)
    elif victim == "directory":
        directory.restart()
    elif fault == "kill":
        rng.choice(daemons[1:]).restart()
    else:
        daemon = rng.choice(daemons[1:])
        assert daemon.stop() == 0, daemon.log[-3000:]
        daemon.start()
    return f"{victim} {'paused' if fault == 'pause' else 'restarted'}"


def soak(seconds, seed):
    """Returns what was done. Raises AssertionError for anything wrong."""
    rng, faults, kept = random.Random(seed), Counter(), Blocks(16)
    with ExitStack() as stack:
        directory = stack.enter_context(Server())
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        drives = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvd-", dir="/var/tmp"))
        daemons = [
            stack.enter_context(
                Host(
                    SHARES,
                    env={"UCX_TLS": "tcp"},
                    pool_size="12MiB",
                    pool_file=f"{folder}/{index}",
                    host_layout=["HND", "NHD"][index % 2],
                    peer_timeout=1.5,
                    directory=directory.url,
                    disk_path=make_drives(drives, index, 2 - index % 2),
                    disk_size=12 << 20,
                    disk_write_limit="off",
                )
            )
            for index in range(DAEMONS)
        ]
        for daemon in daemons:
            daemon.launch()
        for daemon in daemons:
            daemon.wait_ready()
            daemon["quiet"].put(kept)
        workers = Workers(rng, [{t: daemon[t].socket for t in TENANTS} for daemon in daemons])
        stack.callback(workers.kill)
        start = warmed_up(daemons, directory, workers)
        workers.start()
        watched = [
            *zip(TENANTS, MODELS * 2, [daemons[0]] * 3, strict=False),
            ("red", MODELS[0], daemons[1]),
        ]
        watchers = [
            Watcher(daemon[tenant].socket, tenant, model) for tenant, model, daemon in watched
        ]
        history = History(daemons[0], seconds)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(rng.uniform(0.2, 1.5))
            workers.check()
            history.sample()
            for watcher in watchers:
                watcher.check()
            for daemon in daemons:
                assert daemon.process.poll() is None, f"a daemon died:\n{daemon.log[-3000:]}"
                check_size(daemon)
            faults[harm(rng, daemons, directory, workers)] += 1
        workers.finish()
        for watcher in watchers:
            watcher.stop()
            faults += watcher.counts
        assert all(daemon["quiet"].has(kept) for daemon in daemons), "a share was not kept"
        verdicts = history.verdicts()
        check_rest(daemons, directory, start)
        assert not any("GROWS" in verdict for verdict in verdicts.values()), verdicts
        restored = daemons[0].metric("kvd_path_bytes_total", op="pull", path="disk")
        return {
            **workers.counts(),
            **faults,
            "MiB from one disk": int(restored) >> 20,
            "damaged blocks on it": int(daemons[0].metric("kvd_disk_corrupt_blocks_total")),
            **verdicts,
            "start": start,
            "end": footprint_of(daemons[0]),
        }


def warmed_up(daemons, directory, workers):
    """The first daemon's footprint once it has met its peers, before any fault."""
    workers.start()

    def busy_enough():
        workers.check()
        pulled = all(d.metric("kvd_transfer_bytes_total", op="pull") for d in daemons)
        restored = daemons[0].metric("kvd_path_bytes_total", op="pull", path="disk")
        return pulled and restored and workers.counts()["hand-offs"] >= 40

    wait_until(busy_enough, "the first hand-offs", timeout=200)
    workers.finish()
    settle(daemons, directory)
    return footprint_of(daemons[0])


def check_rest(daemons, directory, start):
    settle(daemons, directory)
    with suppress(AssertionError):
        wait_until(lambda: footprint_of(daemons[0]).is_back_at(start), timeout=90)
    assert footprint_of(daemons[0]).is_back_at(start), f"{footprint_of(daemons[0])} after {start}"
    for daemon in daemons:
        daemon.clear()
        assert (pool := daemon.status().pool).free_bytes == pool.capacity_bytes
        assert not daemon.status().disk_models
        daemon.check_health()
