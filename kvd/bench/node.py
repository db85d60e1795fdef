"""A whole node: eight ranks that copy at once, and the pauses that the largest requests cause."""

import random
from collections.abc import Iterator

import torch

import kvd
from kvd.bench import pauses
from kvd.bench.engines import Ranks, fresh_keys
from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.bench.timing import THREADS, Memcpy, medians
from kvd.bench.vllm_pages import Geometry

_SIZE = 1 << 30
_RANKS = 8


def run() -> list[Result]:
    with (
        local_daemon(pool_size=2 * _SIZE, copy_threads=THREADS) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        speeds = list(_eight_ranks(client))
    return [*speeds, *pauses.run()]


def _eight_ranks(client: kvd.Client) -> Iterator[Result]:
    geometry = Geometry("bf16", _RANKS)
    blocks = _SIZE // _RANKS // geometry.key_bytes
    count = blocks * geometry.pages_per_key
    pages, keys, caches = random.Random(0).sample(range(count), count), fresh_keys(blocks), []
    for rank in range(_RANKS):
        own = geometry.pages(rank, count, lambda n: kvd.shared_empty(n, dtype=torch.uint8).fill_(1))
        caches.append(client.attach(own.model, own.tensors, layout=own.letters, shard=own.shard))
    ranks = Ranks(caches, pages, geometry.pages_per_key)

    def put() -> None:
        keys[:] = fresh_keys(blocks)
        ranks.put(keys)

    memcpy = Memcpy(_SIZE, THREADS).parallel
    took = medians({"memcpy": memcpy, "put": put, "get": lambda: ranks.get(keys)}, 15)
    speed = {name: _SIZE / seconds / 1e9 for name, seconds in took.items()}
    for op in ("put", "get"):
        rival = f"memcpy on {THREADS} threads"
        yield Result(f"eight ranks at once: {op}", speed[op], rival, speed["memcpy"], "GB/s")
