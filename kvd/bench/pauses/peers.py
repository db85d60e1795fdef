"""Pauses at each end of a pull of the most keys."""

import torch

import kvd
from kvd.bench.engines import fresh_keys
from kvd.bench.latency import Watcher
from kvd.bench.local_daemon import local_daemon
from kvd.bench.pauses.limit import pause_result
from kvd.bench.ports import free_address
from kvd.bench.report import Result
from kvd.geometry.limits import MAX_KEYS
from kvd.v1 import kvd_pb2 as pb

_MODEL = kvd.Model("plain", block_tokens=1, layers=1, kv_heads=1, head_dim=64, dtype="uint8")
_POOL_SIZE = 1 << 30
_ROUNDS = 5


def run() -> list[Result]:
    keys, results = fresh_keys(MAX_KEYS), []
    tensor = kvd.shared_empty((MAX_KEYS, 2, 1, 64), dtype=torch.uint8).fill_(1)
    with (
        local_daemon(pool_size=_POOL_SIZE, peer_listen=free_address()) as source,
        local_daemon(pool_size=_POOL_SIZE) as reader,
        kvd.connect(source.socket, timeout=60) as prefill,
        kvd.connect(reader.socket, timeout=60) as decode,
        prefill.attach(_MODEL, [tensor], layout="BKND") as cache,
    ):
        cache.put(keys, range(MAX_KEYS)).result()
        ticket = prefill.lease(_MODEL, keys, ttl=3600).ticket

        def pull() -> None:
            with decode.pull(_MODEL, keys, ticket).result() as lease:
                if lease.count < MAX_KEYS:
                    raise kvd.PullFailed(f"only {lease.count} blocks came; report this")

        for end, daemon in ("reader", reader), ("source", source):
            pauses = []
            with Watcher(daemon.socket) as watcher:
                for _ in range(_ROUNDS):
                    reader.call("Clear", pb.ClearRequest())
                    pauses.append(watcher.longest_during(pull))
            name = f"pull of {MAX_KEYS:,} keys from another node, at the {end}"
            results.append(pause_result(name, pauses))
    return results
