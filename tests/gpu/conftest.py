"""Every test here runs on a real GPU: once for each mover, and once staged."""

import pytest
import torch

import kvd
from tests.daemons import Daemon


@pytest.fixture(scope="session", params=["auto", "dma", "kernel", "staged"])
def way(request):
    return request.param


@pytest.fixture(scope="session")
def daemon(way):
    with Daemon(pool_size="1GiB", cuda_mover="auto" if way == "staged" else way) as running:
        yield running
        assert running.process.poll() is None, running.log
        for trouble in ("Traceback", "no copy kernel", "wrong bytes", "are pinned ("):
            assert trouble not in running.log, running.log


@pytest.fixture(autouse=True)
def on_the_gpu(way, monkeypatch):
    """Puts the other tests' shared tensors on the GPU, and lets none fall back unnoticed."""
    attach = kvd.Client.attach

    def attach_and_check(self, model, tensors, **keywords):
        cache = attach(self, model, tensors, **keywords)
        while not isinstance(tensors, torch.Tensor):
            tensors = tensors[0]
        assert cache.path == ("cuda-ipc" if tensors.is_cuda and way != "staged" else "staged")
        return cache

    def empty(shape, *, dtype):
        return torch.empty(shape, dtype=dtype, device="cuda")

    monkeypatch.setenv("KVD_STAGED", str(int(way == "staged")))
    monkeypatch.setattr(kvd, "shared_empty", empty)
    monkeypatch.setattr(kvd.Client, "attach", attach_and_check)
