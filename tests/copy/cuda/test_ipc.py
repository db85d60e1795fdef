"""The CUDA IPC path, from `attach` to the driver, on the stand-ins for torch and libcuda."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kvd
from kvd.client.paths import exports
from tests import oracle
from tests.copy.cuda.workers import filled, llama, llama_kv, works
from tests.end_to_end.test_any_topology import round_trip

pytestmark = pytest.mark.usefixtures("late")


@pytest.mark.parametrize("seed", range(8))
def test_any_topology(cuda_daemon, cuda_client, name, seed):
    staged = cuda_daemon.log.count("is staged")
    round_trip(cuda_client, name, seed)
    assert cuda_daemon.log.count("is staged") == staged


@pytest.mark.parametrize(
    ("layout", "tp", "route"),
    [("BHKND", 1, "dma"), ("KBHDN", 1, "dma-bounce"), ("KBNHD", 4, "kernel")],
)
def test_many_batches_over_several_chunks(cuda_daemon, cuda_client, name, layout, tp, route):
    """Both buffers are used again, and slots lie across the edges of pinned chunks."""
    blocks = 360 * tp  # 68 MiB a rank
    model = llama(name, 3)
    worker = oracle.Worker(model, layout, kvd.Shard(tp=(0, tp)), page_count=blocks)
    for seed, buffer in enumerate(worker.buffers):
        torch.arange(seed, 3 * len(buffer) // 4, 3, out=buffer.view(torch.int32))
    before = [buffer.clone() for buffer in worker.buffers]
    keys, pages = model.keys(range(16 * blocks)), worker.pick_pages(16 * blocks)
    with worker.attach(cuda_client) as cache:
        assert cache.path == "cuda-ipc"
        cuda_daemon.wait_pinned()
        moved = cuda_daemon.moved().get(route, 0)
        cache.put(keys, pages).result(60)
        worker.blank()
        cache.get(keys, pages).result(60)
    assert all(a.equal(b) for a, b in zip(worker.buffers, before, strict=True))
    assert cuda_daemon.moved()[route] - moved == 2 * sum(len(buffer) for buffer in before)


def test_the_pool_is_pinned_in_chunks(cuda_daemon, cuda_client, name):
    """One call for all of a large pool would stall every other CUDA call for minutes."""
    with filled(name)[0].attach(cuda_client):
        cuda_daemon.wait_pinned()
    assert cuda_daemon.count("register") == 4
    assert cuda_daemon.metric("kvd_cuda_pinned_bytes") == 256 << 20


def test_each_gpu_has_a_context_of_its_own(cuda_daemon, cuda_client, late, name):
    model, kv = llama(name), llama_kv(3)
    oracle.put_all(cuda_client, oracle.deployment(model), kv)
    late.gpu = 1
    assert oracle.all_read(cuda_client, oracle.deployment(model), kv)
    assert "using GPU-00000000" in cuda_daemon.log and "using GPU-11111111" in cuda_daemon.log


def test_a_request_is_bounded_by_the_real_allocation(cuda_client, name, monkeypatch):
    by_handles = exports.by_handles

    def lying(*arguments):
        export = by_handles(*arguments)
        export.request.tensors[0].offset += 4
        return export

    monkeypatch.setattr(exports, "by_handles", lying)
    assert "a tensor ends at byte" in filled(name)[0].attach(cuda_client).path_reason


def test_the_driver_is_first_loaded_for_a_cuda_worker(start_daemon, name):
    with (
        start_daemon(steer=["hold-pinning"]) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        maps = Path(f"/proc/{daemon.process.pid}/maps")
        oracle.Worker(llama(name), memory="cpu").attach(client)
        assert "libcuda" not in maps.read_text()

        # Nothing waits for the pinning: until it is done, the bounce buffer serves.
        worker, keys, pages, kv = filled(name, layout="BHKND")
        cache = worker.attach(client)
        cache.put(keys, pages).result(60)
        assert "dma" not in daemon.moved()
        daemon.let_go("hold-pinning")
        daemon.wait_pinned()
        worker.blank()
        cache.get(keys, pages).result(60)
        assert worker.holds(kv, pages)
        assert daemon.moved()["dma"] == kv.nbytes
        assert daemon.metric("kvd_cuda_pinned_bytes") == 64 << 20
        assert daemon.count("context") == 1
        assert not any(word in maps.read_text() for word in ("torch", "triton"))

        cache.close()
        assert daemon.count("close") == daemon.count("open") == 3


@pytest.mark.parametrize(
    ("version", "switch", "batches"),
    [("12.8", "on", {"batch-12.8"}), ("12.4", "on", set()), ("13.0", "off", set())],
)
def test_older_drivers_and_batches_switched_off(start_daemon, name, version, switch, batches):
    with (
        start_daemon(version, cuda_mover="dma", cuda_batches=switch) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        oracle.put_all(client, oracle.deployment(llama(name), tp=2), llama_kv(3))
        assert oracle.all_read(client, oracle.deployment(llama(name), layout="KBHND"), llama_kv(3))
        assert set(filter(daemon.count, ["batch-12.8", "batch-13.0"])) == batches
        assert not any(route.startswith("kernel") for route in daemon.moved())


def test_a_driver_that_refuses_the_cubin_gets_ptx(start_daemon, name):
    with (
        start_daemon("12.4", ["cuda-12"], cuda_mover="kernel") as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        worker, *rest = filled(name)
        assert works(worker.attach(client), worker, *rest)
        assert daemon.count("ptx") == 1 and "no copy kernel" not in daemon.log


def test_the_doctor_sees_the_gpus_without_a_context(libraries, tmp_path):
    script = "from kvd.copy.cuda.survey import describe_gpus; print(*describe_gpus(), sep='\\n')"
    env = {"LD_LIBRARY_PATH": str(libraries / "13.0"), "STAND_IN": str(tmp_path)}
    lines = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).splitlines()
    assert lines[:2] == [
        "driver for CUDA 13.0; copies are batched",
        "Stand-in, GPU-11111111-1111-1111-1111-111111111111",
    ]
    assert (tmp_path / "log").read_text().split() == ["init"]
