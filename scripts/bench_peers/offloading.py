"""Hits and lookups, beside the part of vLLM's own OffloadingConnector that runs without a GPU."""

import json
import statistics
import tempfile
from collections.abc import Callable, Mapping
from functools import partial

import kvd
from kvd.bench.engines import fresh_keys
from kvd.bench.latency import small_cache
from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.bench.timing import timed
from kvd.bench.trace import replay
from kvd.bench.trace_baselines import Trace
from scripts.bench_peers.contest import best
from scripts.bench_peers.peer_process import peer_process

POOL = 1024
_CHAIN = 2048


def run(traces: Mapping[str, Trace]) -> list[Result]:
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps(list(traces.values())), file=file, flush=True)
        options = {"traces": file.name, "pool": POOL, "chain": _CHAIN}
        with peer_process("offloading_manager", {}, ".venv-vllm", **options) as ask:
            theirs = {policy: ask(policy.lower()) for policy in ("LRU", "ARC")}
            results = [_lookup(partial(ask, "lookup"))]
    for number, (name, trace) in enumerate(traces.items()):
        percent, work = 100 / sum(map(len, trace)), f"hits in {POOL:,} blocks, {name}"
        own = percent * replay(trace, POOL)
        set_ups = (
            Result(work, own, f"OffloadingConnector, {policy}", percent * hits[number], "%")
            for policy, hits in theirs.items()
        )
        results.append(best(set_ups))
    return results


def _lookup(peer: Callable[[], float]) -> Result:
    with local_daemon(pool_size="64MiB") as daemon, kvd.connect(daemon.socket) as client:
        model, cache = small_cache(client, _CHAIN)
        keys = fresh_keys(_CHAIN)
        cache.put(keys, range(_CHAIN)).result()
        rounds = [(timed(lambda: client.lookup(model, keys)), peer()) for _ in range(500)]
    own, theirs = (statistics.median(seconds) * 1e6 for seconds in zip(*rounds, strict=True))
    name = f"scheduler's lookup of {_CHAIN:,} keys"
    return Result(name, own, "OffloadingConnector, in its own process", theirs, "us")
