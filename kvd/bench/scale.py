"""A million blocks: what they cost in time, in memory, and in pauses of the event loop."""

import time
from pathlib import Path

import torch

import kvd
from kvd.bench.engines import fresh_keys
from kvd.bench.latency import Watcher, small_cache
from kvd.bench.local_daemon import LocalDaemon, local_daemon
from kvd.bench.report import Result
from kvd.bench.timing import medians

_BLOCKS = 1 << 20
_BLOCK_BYTES = 4096
_CHAIN = 2048


class _Filled:
    """A daemon whose pool is full, so that each put evicts as much as it stores."""

    def __init__(self, client: kvd.Client, blocks: int) -> None:
        self._client = client
        self._model, self._cache = small_cache(client, _CHAIN)
        for _ in range(blocks // _CHAIN):
            self.put()

    def put(self) -> None:
        self._keys = fresh_keys(_CHAIN)
        self._cache.put(self._keys, range(_CHAIN)).result()

    def lookup(self) -> None:
        if self._client.lookup(self._model, self._keys) != _CHAIN:
            raise kvd.Miss("blocks that were just put are gone; report this")


def run() -> list[Result]:
    with (
        local_daemon(pool_size=_BLOCKS // 10 * _BLOCK_BYTES) as small,
        local_daemon(pool_size=_BLOCKS * _BLOCK_BYTES) as large,
        kvd.connect(small.socket) as small_client,
        kvd.connect(large.socket) as large_client,
        Watcher(large.socket) as watcher,
    ):
        empty = _resident(large)
        many = _Filled(large_client, _BLOCKS)
        index_bytes = (_resident(large) - empty) / _BLOCKS
        few = _Filled(small_client, _BLOCKS // 10)
        rivals = {"put": few.put, "lookup": few.lookup}
        took = medians(rivals | {"put, more": many.put, "lookup, more": many.lookup}, 200)
        _evict_en_masse(large_client)
        pause = watcher.longest()
        watcher.stop()
        beside = _resident(large) - _BLOCKS * _BLOCK_BYTES
        idle = _idle_share(large)
    return [
        *(
            Result(
                f"{op} of 2,048 keys among a million blocks",
                took[f"{op}, more"] * 1e6,
                "among a tenth of them",
                took[op] * 1e6,
                "us",
            )
            for op in ("lookup", "put")
        ),
        Result("index, for each block", index_bytes, "the limit", 400, "B"),
        Result("slowest empty call while filling and evicting", pause * 1e3, "the limit", 50, "ms"),
        Result(
            "memory beside the pool, with a million blocks", beside / 2**20, "the limit", 500, "MiB"
        ),
        Result("processor time when idle", idle * 100, "the limit", 1, "%"),
    ]


def _evict_en_masse(client: kvd.Client) -> None:
    """One put of 1 GiB in 32 MiB blocks, which displaces a quarter of a million."""
    model = kvd.Model(
        "large",
        block_tokens=1,
        layers=1,
        kv_heads=1,
        head_dim=32 << 20,
        dtype=torch.uint8,
        planes=1,
    )
    page = kvd.shared_empty((1, 1, 32 << 20), dtype=torch.uint8).fill_(1)
    client.attach(model, [page], layout="BND").put(fresh_keys(32), [0] * 32).result()


def _resident(daemon: LocalDaemon) -> int:
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


def _idle_share(daemon: LocalDaemon, seconds: float = 5.0) -> float:
    before = daemon.cpu_seconds()
    time.sleep(seconds)
    return (daemon.cpu_seconds() - before) / seconds
