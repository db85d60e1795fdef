"""Gets that are large enough to be joined, or to be read in the order of their slots."""

import pytest
import torch

import kvd
from tests.oracle import deployment, keys_and_tail, put_all, whole_kv

BLOCKS = 40


@pytest.fixture(scope="module")
def kv():
    return whole_kv(2, BLOCKS * 64 - 5, 4, 256)  # 40 MiB


@pytest.mark.parametrize(
    ("written", "read", "splits"),
    [
        ("KBHND", "KBHND", {"dcp": 2}),
        ("KBHND", "KBHND", {"tp": 8}),  # each head has two replicas
        ("KBHND", "BKHND", {}),
        ("BHNKD", "KBNHD", {"dcp": 2, "interleave": 2}),
    ],
)
def test_ranks_that_get_at_once_have_each_their_own_part(client, name, kv, written, read, splits):
    model = kvd.Model(
        name, block_tokens=64, layers=2, kv_heads=4, head_dim=256, dtype=torch.float32
    )
    put_all(client, deployment(model, layout=written, page_count=BLOCKS), kv)
    workers = deployment(model, layout=read, page_count=BLOCKS, **splits)
    keys, tail = keys_and_tail(model, kv.shape[2])
    pages = [worker.pick_pages(kv.shape[2], seed) for seed, worker in enumerate(workers)]
    caches = [worker.attach(client) for worker in workers]
    for future in [c.get(keys, own, tail=tail) for c, own in zip(caches, pages, strict=True)]:
        future.result(60)
    assert all(worker.holds(kv, own) for worker, own in zip(workers, pages, strict=True))
