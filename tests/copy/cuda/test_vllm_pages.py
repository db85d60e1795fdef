"""vLLM's default pages, through a daemon and its driver: the right bytes, and all by plain DMA."""

import pytest
import torch

import kvd
from tests import oracle

TOKENS = 3 * 128


def engine(model, tp, layout="BHND"):
    """Fused rows in pages of 64 tokens."""
    return oracle.deployment(model, tp, layout=layout, page_tokens=64, page_count=8)


def routes_taken(daemon, client, writers, readers):
    spec = writers[0].spec
    kv = oracle.whole_kv(2, TOKENS, spec.kv_heads, spec.head_dim, spec.dtype, planes=1)
    with writers[0].attach(client):
        daemon.wait_pinned()
        before = daemon.moved()
    oracle.put_all(client, writers, kv)
    assert oracle.all_read(client, readers, kv)
    # Each attach adds a probe of a few KiB.
    moved = {route: size - before.get(route, 0) for route, size in daemon.moved().items()}
    return {route for route, size in moved.items() if size >= kv.nbytes / 2}


def model_of(name, dtype, heads=8, row=256):
    shape = {"layers": 2, "kv_heads": heads, "head_dim": row, "planes": 1}
    return kvd.Model(name, block_tokens=128, dtype=dtype, **shape)


@pytest.mark.parametrize("path", ["cuda-ipc", "cuda-vmm"])
@pytest.mark.parametrize(
    ("dtype", "writes", "reads"),
    [(torch.bfloat16, 1, 8), (torch.bfloat16, 4, 2), (torch.uint8, 1, 4), (torch.uint8, 8, 2)],
)
def test_any_two_tps_go_by_dma(cuda_daemon, cuda_client, gpu, name, path, dtype, writes, reads):
    gpu.use(path)
    model = model_of(name, dtype)
    ranks = engine(model, writes), engine(model, reads)
    assert routes_taken(cuda_daemon, cuda_client, *ranks) == {"dma"}


def test_latents_go_by_dma(cuda_daemon, cuda_client, name):
    model = model_of(name, torch.bfloat16, heads=1, row=576)
    assert routes_taken(cuda_daemon, cuda_client, engine(model, 2), engine(model, 1)) == {"dma"}


@pytest.mark.parametrize(("reads", "routes"), [("BNHD", {"dma"}), ("BHND", {"dma", "dma-bounce"})])
def test_only_a_reader_of_another_layout_pays(cuda_daemon, cuda_client, name, reads, routes):
    model = model_of(name, torch.bfloat16)
    ranks = engine(model, 1, "BNHD"), engine(model, 1, reads)
    assert routes_taken(cuda_daemon, cuda_client, *ranks) == routes
