"""What the daemon takes at start, and what it refuses."""

import os
import re
import resource
import sys
from pathlib import Path

import pytest

import kvd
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
