"""Pauses during the first requests for the largest models."""

from collections.abc import Callable
from functools import partial

import torch

import kvd
from kvd.bench.latency import Watcher
from kvd.bench.local_daemon import local_daemon
from kvd.bench.pauses.limit import pause_result
from kvd.bench.report import Result
from kvd.geometry.limits import MAX_BLOCK_TOKENS, MAX_GROUPS, MAX_LAYERS, MAX_SHARDS

_ROUNDS = 3


def run() -> list[Result]:
    results = []
    with (
        local_daemon(pool_size="64MiB") as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
        Watcher(daemon.socket) as watcher,
    ):
        ranks = [kvd.Shard(tp=(rank, MAX_SHARDS)) for rank in range(MAX_SHARDS)]
        cases: dict[str, Callable[[str], object]] = {
            "lookup in a million layers": partial(_look_up, client, MAX_GROUPS, None),
            f"lookup for {MAX_SHARDS:,} shards": partial(_look_up, client, 1, ranks),
            f"put and get of {MAX_LAYERS:,} layers": partial(_copy, client, MAX_LAYERS, 1),
            f"put and get of {MAX_BLOCK_TOKENS:,} pages": partial(
                _copy, client, 1, MAX_BLOCK_TOKENS
            ),
        }
        for name, case in cases.items():
            pauses = [watcher.longest_during(partial(case, f"{name} {n}")) for n in range(_ROUNDS)]
            results.append(pause_result(f"first {name}", pauses))
    return results


def _look_up(client: kvd.Client, groups: int, shards: list[kvd.Shard] | None, name: str) -> None:
    group = kvd.Group(layers=MAX_LAYERS, kv_heads=MAX_SHARDS, head_dim=1, dtype="uint8")
    model = kvd.Model(name, block_tokens=1, groups={str(n): group for n in range(groups)})
    client.lookup(model, [b"key"], shard=shards)


def _copy(client: kvd.Client, layers: int, pages: int, name: str) -> None:
    """One block, with a token in each page."""
    model = kvd.Model(
        name, block_tokens=pages, layers=layers, kv_heads=1, head_dim=1, dtype="uint8"
    )
    tensor = kvd.shared_empty((layers, pages, 2, 1, 1), dtype=torch.uint8)
    with client.attach(model, [tensor], layout="LBKND") as cache:
        cache.put([b"key"], range(pages)).result()
        cache.get([b"key"], range(pages)).result()
