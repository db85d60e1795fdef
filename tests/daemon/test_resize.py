"""A restart with another pool_size keeps the cache, or the best of it."""

import asyncio
import ctypes
import fcntl
import os
import subprocess

import numpy as np
import pytest

import kvd
from kvd.copy.cpu.mover import CpuMover
from kvd.daemon import numa, pool_file, startup
from kvd.daemon.config.settings import Settings
from kvd.geometry.model import model_under, space_of
from kvd.geometry.shard import wants_of
from kvd.store import Pool
from tests import oracle, released
from tests.daemon.helpers import (
    BLOCK_BYTES,
    Systemd,
    in_own_mounts,
    kv_of,
    memory_folder,
    run_kvd,
    small_model,
    torture,
    tree,
    with_memory,
)
from tests.daemon.pools import MODELS, OpenPool, keys_of
from tests.daemons import Daemon

KIB, MIB = 1 << 10, 1 << 20
MODEL, CHAIN = small_model("resized"), 8


@pytest.fixture
def path():
    with memory_folder() as folder:
        yield folder / "pool"


def put_chains(daemon, seeds):
    with kvd.connect(daemon.socket, timeout=60) as client:
        worker, pages = oracle.Worker(MODEL), list(range(CHAIN))
        cache = worker.attach(client)
        for seed in seeds:
            worker.fill(kv_of(CHAIN, seed), pages)
            cache.put(MODEL.keys([seed] * 4 * CHAIN), pages).result(60)


def hits_at(size, daemon, seeds):
    """Restart with this size. Returns the blocks that each chain has, all bytes checked."""
    daemon.flags["pool_size"], hits = size, []
    daemon.restart()
    assert daemon.status().pool.capacity_bytes == size
    with kvd.connect(daemon.socket, timeout=60) as client:
        worker = oracle.Worker(MODEL, "KBHND")
        cache = worker.attach(client)
        for seed in seeds:
            keys = MODEL.keys([seed] * 4 * CHAIN)
            pages = list(range(client.lookup(MODEL, keys)))
            worker.blank()
            cache.get(keys[: len(pages)], pages).result(60)
            assert worker.holds(kv_of(CHAIN, seed)[:, :, : 4 * len(pages)], pages)
            hits.append(len(pages))
    return hits


def test_the_release_s_pool_grows_and_shrinks(path):
    with Daemon(prefix=released.prefix(), pool_file=path, pool_size="1MiB") as daemon:
        put_chains(daemon, range(3))
        daemon.prefix = []
        assert hits_at(200 * MIB, daemon, range(3)) == [8, 8, 8]
        put_chains(daemon, range(3, 6))

        def memory_line(size):
            flags = f"--socket={daemon.socket}", f"--pool-file={path}", f"--pool-size={size}"
            lines = run_kvd("doctor", *flags).stdout.splitlines()
            return next(line for line in lines if line[6:].startswith("memory"))

        assert memory_line("7TiB").startswith("FAIL")
        assert memory_line("1MiB").startswith("warn")

        # There is no room for both sizes.
        daemon.prefix = in_own_mounts(with_memory(path.parent, 1024, 128))
        assert hits_at(220 * MIB, daemon, range(6)) == [8] * 6
        assert sum(hits_at(20 * BLOCK_BYTES, daemon, range(6))) == 20
        assert daemon.status().pool.blocks == 20
        assert path.stat().st_blocks * 512 <= 14 * MIB


def test_the_release_s_pool_in_systemd_s_store_shrinks_in_place(tmp_path):
    """The release noted no uses, so the earliest blocks stay."""
    with (
        Systemd(tmp_path / "notify") as manager,
        Daemon(prefix=released.prefix(), env=manager.env, pool_size=MIB) as daemon,
    ):
        manager.wait_for("READY=1")
        with pytest.raises(PermissionError):
            fcntl.fcntl(manager.fds[0], fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
        put_chains(daemon, range(3))
        daemon.prefix = manager.hand_back()
        assert hits_at(20 * BLOCK_BYTES, daemon, range(3)) == [8, 8, 4]
        assert len(manager.fds) == 1


def test_a_pool_on_hugetlbfs_is_resized(tmp_path):
    with open("/proc/meminfo") as figures:
        free = next((int(x.split()[1]) for x in figures if x.startswith("HugePages_Free")), 0)
    if os.geteuid() or free < 32:
        pytest.skip("it needs root, and 32 free huge pages")
    subprocess.run(["mount", "-t", "hugetlbfs", "-o", "size=56m", "none", tmp_path], check=True)
    try:
        with Daemon(pool_file=tmp_path / "pool", pool_size=30 * MIB) as daemon:
            put_chains(daemon, range(3))
            assert hits_at(36 * MIB, daemon, range(3)) == [8, 8, 8]
            assert sum(hits_at(20 * BLOCK_BYTES, daemon, range(3))) == 20
            assert (tmp_path / "pool").stat().st_blocks * 512 <= 14 * MIB
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_smaller_pool_keeps_what_was_used_last_and_prefixes_before_tails(path):
    model, mover = MODELS[0], CpuMover(1)
    chains = np.arange(1, 121).reshape(6, 20)
    pool = OpenPool(path, 200 * 2 * KIB, mover)
    for chain in chains:
        asyncio.run(pool.put(model, chain[:10]))
    asyncio.run(pool.store.lookup(wants_of(model, ()), keys_of(chains[1])))
    asyncio.run(pool.put(model, chains[1, 10:]))  # the tail is newer than its prefix
    asyncio.run(pool.put(MODELS[1], chains[0, :1]))
    asyncio.run(pool.store.lookup(wants_of(model, ()), keys_of(chains[0, :10])))
    for blocks, lengths in ((46, [10, 20, 0, 0, 5, 10]), (32, [10, 20, 0, 0, 0, 1])):
        pool.close()
        pool = OpenPool(path, blocks * 2 * KIB, mover)
        found = pool.store.find(space_of(model, None), keys_of(chains.ravel())).reshape(6, 20) != 0
        assert (found == (np.arange(20) < np.array(lengths)[:, None])).all()
    assert (asyncio.run(pool.served(model, chains[found]))).all()


def test_each_tenant_keeps_its_share_of_a_smaller_pool(path):
    group = MODELS[0].groups
    quiet, loud = (model_under(MODELS[0]._key_scheme, "a", 1, group, name) for name in "ql")
    pool = OpenPool(path, MIB, CpuMover(1))
    pool.store.shares.set({"q": MIB // 4, "l": MIB // 4})
    for model, count in ((quiet, 40), (MODELS[0], 3), (loud, 300)):
        words = np.ones((count, 2, 4), np.int64)
        asyncio.run(pool._copy(pool.transfers.put, model, range(count), words, None))
    pool.close()
    file = pool_file.claim(Settings(pool_file=str(path), pool_size=128 * KIB))
    shares = {"q": 32 * KIB, "l": 32 * KIB}
    stored = startup.open_store(128 * KIB, file, numa.Placement("off"), shares).stored()
    os.close(file.fd)
    kept = {space.tenant: blocks for space, (blocks, _) in stored.items()}
    assert kept == {"q": 16, "": 3, "l": 45}


def test_zones_follow_a_resize(path, tmp_path, monkeypatch):
    nodes = tree(tmp_path, {"has_memory": "0-1", "node0/cpulist": 0, "node1/cpulist": 1})
    moved = []

    def call(name, *words):
        if name == "mbind":
            address, size, _, mask, _, flags = words
            moved.append((address, size, ctypes.c_uint64.from_address(mask).value, flags))

    monkeypatch.setattr(numa, "_call", call)
    OpenPool(path, 4 * MIB, None).close()
    file = pool_file.claim(Settings(pool_file=str(path), pool_size=12 * MIB))
    at = startup.open_store(12 * MIB, file, numa.Placement("split", nodes)).pool.address
    os.close(file.fd)
    assert moved == [(at, 6 * MIB, 0b01, 2), (at + 6 * MIB, 6 * MIB, 0b10, 2)]  # MPOL_MF_MOVE


def test_the_kernel_takes_the_call_that_moves_a_zone(caplog):
    if not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("the kernel has no NUMA")
    numa.Placement("off").gather(Pool(3 * MIB + 2 * KIB, nodes=[0, 0]), 1)
    assert not caplog.text


def test_a_resize_survives_sigkill_at_any_step(path):
    assert torture("kill_resize", path, 20).keys() >= {"before the switch", "moving"}
