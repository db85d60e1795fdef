"""A whole node: eight ranks that copy at once, and the pauses that the largest requests cause."""

import os
import random
from collections.abc import Iterator

import torch

import kvd
from kvd.bench import pauses
from kvd.bench.engines import fresh_keys
from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.bench.timing import Memcpy, medians
from kvd.bench.vllm_pages import Geometry

_SIZE = 1 << 30
_RANKS = 8
_THREADS = min(len(os.sched_getaffinity(0)), _RANKS)


def run() -> list[Result]:
    with (
        local_daemon(pool_size=2 * _SIZE, copy_threads=_THREADS) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        speeds = list(_eight_ranks(client))
    return [*speeds, *pauses.run(_THREADS)]


def _eight_ranks(client: kvd.Client) -> Iterator[Result]:
    geometry = Geometry("bf16", _RANKS)
    blocks = _SIZE // _RANKS // geometry.key_bytes
    count = blocks * geometry.pages_per_key
    pages, keys, caches = random.Random(0).sample(range(count), count), fresh_keys(blocks), []
    for rank in range(_RANKS):
        own = geometry.pages(rank, count, lambda n: kvd.shared_empty(n, dtype=torch.uint8).fill_(1))
        caches.append(client.attach(own.model, own.tensors, layout=own.letters, shard=own.shard))

    def put() -> None:
        keys[:] = fresh_keys(blocks)
        for future in [cache.put(keys, pages) for cache in caches]:
            future.result()

    def get() -> None:
        for future in [cache.get(keys, pages) for cache in caches]:
            future.result()

    took = medians({"memcpy": Memcpy(_SIZE, _THREADS).parallel, "put": put, "get": get}, 15)
    for cache in caches:
        cache.close()
    speed = {name: _SIZE / seconds / 1e9 for name, seconds in took.items()}
    for op in ("put", "get"):
        rival = f"memcpy on {_THREADS} threads"
        yield Result(f"eight ranks at once: {op}", speed[op], rival, speed["memcpy"], "GB/s")
