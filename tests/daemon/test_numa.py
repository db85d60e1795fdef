"""Where the pool and the copy threads are placed."""

import ctypes
import os
import re
import threading
from pathlib import Path

import pytest

import kvd
from kvd.daemon import numa, startup
from kvd.daemon.numa import Placement
from kvd.store.pool import Pool
from tests.daemon.helpers import (
    tree,
)
from tests.daemons import Daemon


def test_a_bound_pool_has_the_policy_and_stays_out_of_core_dumps():
    if not Path("/proc/self/numa_maps").exists():
        pytest.skip("the kernel has no NUMA")
    with Daemon(numa="0", pool_size="48MiB") as daemon:
        process = Path(f"/proc/{daemon.process.pid}")
        pools = re.findall(
            rf"(\w+)-.*\nSize: +{48 << 10} kB\n(?:.*\n)*?VmFlags:(.*)",
            (process / "smaps").read_text(),
        )
        ((address, flags),) = pools
        assert " dd " in flags
        policies = dict(re.findall(r"(\w+) (\S+).*", (process / "numa_maps").read_text()))
        assert policies[address] == "bind:0"


@pytest.fixture
def nodes(tmp_path):
    """Two nodes with a CPU each, and one that is only memory."""
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("there is one CPU")
    files = {"has_memory": "0-1,4", "node0/cpulist": cpus[0], "node1/cpulist": cpus[1]}
    return tree(tmp_path, files | {"node4/cpulist": ""}), cpus


def thread_cpus(placement):
    found = []
    thread = threading.Thread(
        target=lambda: (placement.pin_thread(), found.extend(os.sched_getaffinity(0)))
    )
    thread.start()
    thread.join()
    return sorted(found)


def test_copy_threads_follow_the_pool(nodes):
    folder, cpus = nodes
    spread = Placement("interleave", folder)
    assert spread.nodes == [0, 1]
    assert [thread_cpus(spread) for _ in range(3)] == [cpus[:1], cpus[1:2], cpus[:1]]
    assert thread_cpus(Placement("1", folder)) == cpus[1:2]
    assert thread_cpus(Placement("4", folder)) == thread_cpus(Placement("off", folder)) == cpus


def test_a_node_that_is_not_there_is_refused(nodes):
    with pytest.raises(kvd.InvalidRequest, match=r"nodes \[0, 1, 4\]"):
        Placement("1-2", nodes[0])


def test_a_split_pool_faults_each_part_in_on_its_node(nodes, monkeypatch):
    steps = []

    def policy(name, mode, mask, _):
        steps.append((name, mode, mask and ctypes.c_uint64.from_address(mask).value))

    monkeypatch.setattr(numa, "_call", policy)
    monkeypatch.setattr(Pool, "fault_in", lambda _, zone, *__, **___: steps.append(zone))
    store = startup.open_store(8 << 20, None, Placement("split", nodes[0]))
    assert (store.pool.nodes, store.pool.zone_size) == ((0, 1), 4 << 20)
    prefer, default = ("set_mempolicy", 1), ("set_mempolicy", 0, 0)
    assert steps[-6:] == [(*prefer, 0b01), 0, default, (*prefer, 0b10), 1, default]


def test_the_pool_is_split_only_beside_a_gpu(nodes, monkeypatch):
    monkeypatch.setattr(numa, "_NVIDIA", nodes[0] / "nvidiactl")
    assert Placement("auto", nodes[0]).zone_nodes() == []
    (nodes[0] / "nvidiactl").touch()
    assert Placement("interleave", nodes[0]).zone_nodes() == []
    if Path("/proc/self/numa_maps").exists():
        assert Placement("auto", nodes[0]).zone_nodes() == [0, 1]
