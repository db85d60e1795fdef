"""Puts and gets of scattered pages, beside Mooncake Store and LMCache."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

import kvd
from kvd.bench.engines import Engine, fresh_keys
from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from scripts.bench_peers.contest import best, require_right_bytes, speeds
from scripts.bench_peers.peer_process import peer_process
from scripts.bench_peers.peers import workload
from scripts.bench_peers.peers.harness import THREADS
from scripts.bench_peers.peers.workload import BLOCKS, SIZE

Commands = Mapping[str, Callable[[], Any]]

_lmcache = partial(peer_process, "lmcache_server", {"OMP_NUM_THREADS": str(THREADS)})
# Each peer's set-ups.
_PEERS = [
    {"Mooncake Store": partial(peer_process, "mooncake_store", {"MC_STORE_MEMCPY": "1"})},
    {
        "LMCache, engine-driven": partial(_lmcache, mode="engine_driven"),
        "LMCache, server-driven": partial(_lmcache, mode="lmcache_driven"),
    },
]


def run() -> list[Result]:
    results: list[Result] = []
    for permute in (True, False):
        with _kvd(permute) as own:
            for set_ups in _PEERS:
                pairs = []
                for name, start in set_ups.items():
                    with start(permute=permute) as ask:
                        pairs.append(_contest(own, name, ask, permute))
                results += map(best, zip(*pairs, strict=True))
            require_right_bytes("kvd", own["check"]())
    return results


def _contest(own: Commands, name: str, ask: Callable[[str], Any], permute: bool) -> list[Result]:
    timers: dict[str, Callable[[], float]] = {}
    for op in ("put", "get"):
        timers |= {op: own[op], f"peer's {op}": partial(ask, op)}
    speed = speeds(timers, SIZE)
    require_right_bytes(name, ask("check"))
    how = "with the permute" if permute else "without the permute"
    if permute and name == "Mooncake Store":
        name += " and our NumPy permute"  # it has none of its own
    return [
        Result(f"{op} {how}", speed[op], name, speed[f"peer's {op}"], "GB/s")
        for op in ("put", "get")
    ]


class _Kvd(workload.Store):
    """Its pool is never cleared, so each timed put evicts as much as it stores."""

    def __init__(self, engine: Engine) -> None:
        (self._cache,) = engine.caches
        self.layers = [tensor.view(torch.int16).numpy() for tensor in engine.tensors[0]]

    def before_put(self) -> None:
        self._keys = fresh_keys(BLOCKS)

    def put(self, pages: list[int]) -> None:
        self._cache.put(self._keys, pages).result()

    def get(self, pages: list[int]) -> None:
        self._cache.get(self._keys, pages).result()


@contextmanager
def _kvd(permute: bool) -> Iterator[Commands]:
    with (
        local_daemon(pool_size=3 * SIZE // 2, copy_threads=THREADS) as daemon,
        kvd.connect(daemon.socket) as client,
        Engine(client, BLOCKS, "KBNHD" if permute else "KBHND") as engine,
    ):
        yield workload.commands(_Kvd(engine))
