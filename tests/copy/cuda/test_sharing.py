"""Both IPC paths, as a worker sees them. tests/gpu runs these on a real GPU too."""

import functools
import logging
import os

import pytest

import kvd
from tests.copy.cuda.gpus import gpu_descriptors
from tests.copy.cuda.workers import filled, works
from tests.daemons import wait_until
from tests.end_to_end.test_any_topology import round_trip


@pytest.mark.parametrize("seed", range(4))
def test_any_topology_over_descriptors(gpu, cuda_daemon, cuda_client, name, seed):
    gpu.use("cuda-vmm")
    staged = cuda_daemon.log.count("is staged")
    round_trip(cuda_client, name, seed)
    assert cuda_daemon.log.count("is staged") == staged and "(cuda-vmm)" in cuda_daemon.log


@pytest.mark.parametrize(("layout", "tp"), [("BHKND", 1), ("KBNHD", 1), ("KBNHD", 4)])
def test_pages_that_span_two_allocations(gpu, cuda_client, name, layout, tp):
    gpu.use("cuda-vmm")
    worker, *rest = filled(name, 12, layout, spare=1, shard=kvd.Shard(tp=(0, tp)))
    with worker.attach(cuda_client) as cache:
        assert cache.path == "cuda-vmm" and works(cache, worker, *rest)


@pytest.mark.parametrize(
    ("memory", "cuda_vmm", "path", "reason"),
    [
        ("cuda-vmm", True, "cuda-vmm", "cuda_vmm is set"),
        ("cuda-ipc", False, "cuda-ipc", "cuda_vmm is not set"),
        ("cuda-ipc", True, "cuda-ipc", "not VMM allocations"),
        ("cuda-vmm", False, "staged", "set cuda_vmm"),
        ("unexportable", True, "staged", "no file descriptor"),
        ("staged", True, "staged", "KVD_STAGED is set"),
    ],
)
def test_one_line_says_why_it_is_this_path(
    gpu, cuda_client, name, caplog, monkeypatch, memory, cuda_vmm, path, reason
):
    gpu.use(memory)
    if memory == "unexportable":
        monkeypatch.setattr(kvd, "shared_empty", functools.partial(gpu.vmm_empty, handle_types=0))
    worker, *rest = filled(name)
    caplog.set_level(logging.INFO, "kvd")
    with cuda_client.attach(
        worker.model, worker.tensors, layout=worker.layout, cuda_vmm=cuda_vmm
    ) as cache:
        (line,) = caplog.messages
        assert cache.path == path and path in line
        assert reason in cache.path_reason and reason in line
        assert works(cache, worker, *rest)


def test_after_sleep_the_new_allocations_serve_and_the_old_are_free(
    gpu, cuda_daemon, cuda_client, name
):
    """The addresses stay the same, so a daemon that kept its mapping would copy without a fault."""
    gpu.use("cuda-vmm")
    worker, keys, pages, kv = filled(name, 64)
    with worker.attach(cuda_client) as cache:
        cache.put(keys, pages).result(60)
        cuda_daemon.wait_pinned()
    pids = os.getpid(), cuda_daemon.process.pid
    descriptors, held = [gpu_descriptors(pid) for pid in pids], gpu.held(cuda_daemon)
    for _ in range(3):
        gpu.synchronize()
        for memory in gpu.reservations:
            memory.release()
        assert held - gpu.held(cuda_daemon) >= kv.nbytes
        for memory in gpu.reservations:
            memory.commit()
        worker.blank()
        with worker.attach(cuda_client) as cache:
            assert cache.path == "cuda-vmm"
            cache.get(keys, pages).result(60)
        assert worker.holds(kv, pages)
    assert [gpu_descriptors(pid) for pid in pids] == descriptors


def test_caches_of_both_kinds_outlive_their_daemon(gpu, start_daemon, name):
    with start_daemon() as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        attached = {}
        for path in ("cuda-ipc", "cuda-vmm"):
            gpu.use(path)
            worker, *rest = filled(name + path)
            attached[path] = worker.attach(client), worker, *rest
        daemon.restart()
        wait_until(lambda: len(daemon.status().workers) == 2, "the workers to attach again")
        assert {worker.path for worker in daemon.status().workers} == set(attached)
        assert all(works(*one) for one in attached.values())
