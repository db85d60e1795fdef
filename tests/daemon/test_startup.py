"""Memory, CPUs and NUMA nodes: what the daemon takes, and what it refuses at start."""

import ctypes
import os
import re
import resource
import sys
import threading
from pathlib import Path

import pytest

import kvd
from kvd.daemon import numa, startup
from kvd.daemon.numa import Placement
from kvd.store.pool import Pool
from kvd.system import limits
from tests.daemon.helpers import (
    in_own_mounts,
    is_served,
    memory_folder,
    refusal,
    store,
    with_memory,
)
from tests.daemons import Daemon

GIB = 1 << 30
MEMINFO = f"MemTotal:  {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {40 << 20} kB\n"
V2 = {
    "proc/meminfo": MEMINFO,
    "proc/self/cgroup": "0::/pod/kvd",
    "proc/self/mountinfo": "9 1 0:9 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
    "sys/fs/cgroup/pod/kvd/memory.max": "max",
    "sys/fs/cgroup/pod/kvd/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    "sys/fs/cgroup/pod/memory.max": 8 * GIB,
    "sys/fs/cgroup/pod/memory.current": 5 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"shmem {GIB}\nactive_file {GIB}\ninactive_file {GIB}",
}
# A container without a cgroup namespace: its own subtree is mounted as the top.
V1 = {
    "proc/meminfo": MEMINFO,
    "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
    "proc/self/mountinfo": "8 1 0:8 /docker/1 /cg/memory rw - cgroup cgroup rw,memory\n"
    "9 1 0:9 /docker/1 /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct",
    "cg/cpu/cpu.cfs_quota_us": 50000,
    "cg/cpu/cpu.cfs_period_us": 100000,
    "cg/memory/memory.limit_in_bytes": 8 * GIB,
    "cg/memory/memory.usage_in_bytes": 5 * GIB,
    "cg/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
}


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_cgroup_limits_memory_and_threads(tmp_path, files):
    memory = limits.memory(tree(tmp_path, files))
    assert (memory.total, memory.available) == (8 * GIB, 5 * GIB)
    assert "cgroup" in memory.limiter
    assert limits.cpus(tmp_path) == 1


def test_without_a_cgroup_the_host_is_the_limit(tmp_path):
    assert limits.memory(tree(tmp_path, {"proc/meminfo": MEMINFO}))[:2] == (64 * GIB, 40 * GIB)
    assert limits.cpus(tmp_path) == len(os.sched_getaffinity(0))


def test_a_pool_over_the_cgroups_limit_is_refused_at_start():
    mounts = re.findall(r"(\S+) (cgroup2?) (\S+)", Path("/proc/mounts").read_text())
    points = [point for point, kind, options in mounts if kind == "cgroup2" or "memory" in options]
    if not points:
        pytest.skip("no cgroup is mounted")
    script = f"mount -t tmpfs none {points[0]}; echo {GIB // 4} > {points[0]}/memory.max"
    status, error = refusal(prefix=in_own_mounts(script), pool_size="512MiB", metrics_listen="off")
    assert status == 1
    assert re.search("cgroup's memory limit of 256 MiB.*lower pool_size.*MemoryMax", error)


@pytest.mark.parametrize(
    ("mount", "cure"),
    [("tmpfs -o size=32m", "enlarge the file system"), ("hugetlbfs -o size=2m", "nr_hugepages")],
)
def test_a_file_system_that_is_too_small_is_refused_and_gives_no_sigbus(tmp_path, mount, cure):
    if "huge" in mount and (os.geteuid() or "huge" not in Path("/proc/filesystems").read_text()):
        pytest.skip("this user cannot mount hugetlbfs")
    prefix = in_own_mounts(f"mount -t {mount} none {tmp_path}")
    status, error = refusal(prefix=prefix, pool_file=tmp_path / "pool", metrics_listen="off")
    assert status == 1
    assert cure in error


def test_a_surviving_pool_does_not_count_twice():
    with memory_folder() as folder:
        flags = {"pool_size": "32MiB", "metrics_listen": "off"}
        with Daemon(pool_file=folder / "pool", **flags) as daemon:
            with kvd.connect(daemon.socket, timeout=60) as client:
                store(client, "model")
                daemon.prefix = in_own_mounts(with_memory(folder, 1024, 16))
                daemon.restart()
                assert is_served(client, "model")
            _, error = refusal(prefix=daemon.prefix, pool_file=folder / "new", **flags)
            assert "the host leaves 16 MiB" in error


def test_no_flags_for_an_ordinary_user_on_a_small_machine(tmp_path):
    """It has no home and low limits, and the metrics port is taken."""
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 4096)
    ulimits = f"ulimit -l 64; ulimit -n {files}; ulimit -S -n 256"
    prefix = in_own_mounts(f"{with_memory(tmp_path, 256, 200)}; {ulimits}")
    squatter = (
        "import os, socket, sys; taken = socket.create_server(('', 9477));"
        "taken.set_inheritable(True); os.execvp(sys.argv[1], sys.argv[1:])"
    )
    prefix += [sys.executable, "-c", squatter, "unshare", "--map-user=1000", "--map-group=1000"]
    env = {"HOME": "/nonexistent", "XDG_RUNTIME_DIR": str(tmp_path)}
    with Daemon(prefix=prefix, env=env, start=False) as daemon:
        daemon.flags, daemon.socket = {}, f"{tmp_path}/kvd/kvd.sock"
        daemon.start()
        assert daemon.status().pool.capacity_bytes == 64 << 20
        assert resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE) == (files, files)
        assert re.search("warning: metrics cannot be served on 127.0.0.1:9477", daemon.log)
        assert re.search("memlock limit of 64 KiB .* LimitMEMLOCK=infinity", daemon.log)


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
