"""A whole node: eight ranks that copy at once, and the pauses that the largest requests cause."""

import os
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import torch

import kvd
from kvd.bench.engines import fresh_keys
from kvd.bench.latency import Watcher
from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.bench.timing import Memcpy, medians
from kvd.bench.vllm_pages import Geometry
from kvd.geometry.limits import MAX_KEYS
from kvd.protocol import wire
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_SIZE = 1 << 30
_RANKS = 8
_THREADS = min(len(os.sched_getaffinity(0)), _RANKS)
_PAUSE_MS = 10

_Request = Callable[[list[bytes]], object]


def run() -> list[Result]:
    with (
        local_daemon(pool_size=2 * _SIZE, copy_threads=_THREADS) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        return [*_eight_ranks(client), *_pauses(client, daemon.socket)]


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


def _pauses(client: kvd.Client, socket: str) -> Iterator[Result]:
    """How long another process's empty call waits, at worst, during each kind of request."""
    model = _model(128)
    tensor = kvd.shared_empty((MAX_KEYS, 2, 1, 64), dtype=torch.uint8).fill_(1)
    cache = client.attach(model, [tensor], layout="BKND")
    requests: dict[str, _Request] = {
        "put": lambda keys: cache.put(keys, range(len(keys))).result(),
        "get": lambda keys: cache.get(keys, range(len(keys))).result(),
        "lookup": lambda keys: client.lookup(model, keys),
        "lease": lambda keys: client.lease(model, keys).release(),
        "remove": lambda keys: client.remove(model, keys),
    }
    with Watcher(socket) as watcher:
        for count in (4096, MAX_KEYS):
            rounds = [fresh_keys(count) for _ in range(3)]
            for op, request in requests.items():
                yield _pause(f"{op} of {count:,} keys", watcher, request, rounds)
        rounds = [fresh_keys(250) for _ in range(3)]
        yield _pause("inline put of 250 MiB", watcher, partial(_put_inline, socket), rounds)


def _pause(name: str, watcher: Watcher, request: _Request, rounds: list[list[bytes]]) -> Result:
    took = statistics.median(watcher.longest_during(partial(request, keys)) for keys in rounds)
    return Result(f"longest pause: {name}", took * 1e3, "the limit", _PAUSE_MS, "ms")


def _put_inline(socket: str, keys: list[bytes]) -> None:
    blocks = pb.Inline(model=wire.model_message(_model(1 << 20)), keys=keys)
    with closing(Connection(socket, 60)) as connection:
        connection.call("Put", pb.PutRequest(blocks=blocks, data=bytes(len(keys) << 20)))


def _model(block_bytes: int) -> kvd.Model:
    width = block_bytes // 2
    return kvd.Model("plain", block_tokens=1, layers=1, kv_heads=1, head_dim=width, dtype="uint8")
