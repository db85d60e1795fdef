"""Every test here runs on a real GPU. `gpu` and the `cuda_` fixtures are as on the stand-in."""

from contextlib import closing

import pytest
import torch

import kvd
from tests.copy.cuda.gpus import RealGpu
from tests.copy.cuda.stand_in import GpuDaemon


@pytest.fixture
def gpu(monkeypatch):
    with closing(RealGpu(monkeypatch)) as one:
        one.use("cuda-ipc")
        yield one


@pytest.fixture(scope="session")
def start_daemon():
    return GpuDaemon


def unharmed(start_daemon, **flags):
    with start_daemon(pool_size="1GiB", **flags) as running:
        yield running
        assert running.process.poll() is None, running.log
        for trouble in ("Traceback", "no copy kernel", "wrong bytes", "are pinned ("):
            assert trouble not in running.log, running.log


@pytest.fixture(scope="session")
def cuda_daemon(start_daemon):
    yield from unharmed(start_daemon)


@pytest.fixture
def cuda_client(cuda_daemon, gpu):
    with kvd.connect(cuda_daemon.socket, timeout=60) as connected:
        yield connected


@pytest.fixture(scope="session", params=["auto", "dma", "kernel", "cuda-vmm", "staged"])
def way(request):
    """Legacy IPC with each mover, and the other paths."""
    return request.param


@pytest.fixture(scope="session")
def daemon(start_daemon, way):
    yield from unharmed(start_daemon, cuda_mover=way if way in ("dma", "kernel") else "auto")


@pytest.fixture
def client(daemon, way, gpu, monkeypatch):
    """For each way. It puts shared tensors on the GPU, and lets none fall back unnoticed."""
    path = way if way in ("cuda-vmm", "staged") else "cuda-ipc"
    gpu.use(path)
    attach = kvd.Client.attach

    def attach_and_check(self, model, tensors, **keywords):
        cache = attach(self, model, tensors, **keywords)
        while not isinstance(tensors, torch.Tensor):
            tensors = tensors[0]
        assert cache.path == (path if gpu.has(tensors) else "staged"), cache.path_reason
        return cache

    monkeypatch.setattr(kvd.Client, "attach", attach_and_check)
    with kvd.connect(daemon.socket, timeout=60) as connected:
        yield connected
