"""The memory and CPUs that the host and its cgroups allow."""

import os

import pytest

from kvd.system import limits
from tests.daemon.helpers import (
    tree,
)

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


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_a_cgroup_limits_memory_and_threads(tmp_path, files):
    memory = limits.memory(tree(tmp_path, files))
    assert (memory.total, memory.available) == (8 * GIB, 5 * GIB)
    assert "cgroup" in memory.limiter
    assert limits.cpus(tmp_path) == 1


def test_without_a_cgroup_the_host_is_the_limit(tmp_path):
    assert limits.memory(tree(tmp_path, {"proc/meminfo": MEMINFO}))[:2] == (64 * GIB, 40 * GIB)
    assert limits.cpus(tmp_path) == len(os.sched_getaffinity(0))
