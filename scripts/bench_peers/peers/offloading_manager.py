"""The scheduler's half of vLLM's OffloadingConnector. The half that copies refuses a CPU."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

from vllm.v1.kv_offload.base import LookupResult, ReqContext, StoreTrigger, make_offload_key
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

from scripts.bench_peers.peers.harness import serve, timed


def _keys(prompt: Sequence[int]) -> list[bytes]:
    return [make_offload_key(block.to_bytes(32, "little"), 0) for block in prompt]


def _found(manager: CPUOffloadingManager, keys: list[bytes], request: ReqContext) -> list[bytes]:
    return list(takewhile(lambda key: manager.lookup(key, request) == LookupResult.HIT, keys))


def _serve_request(manager: CPUOffloadingManager, keys: list[bytes]) -> int:
    """The calls of the connector's scheduler for one request. Returns the blocks that hit."""
    request = ReqContext("request")
    for position, key in enumerate(keys, 1):
        request.set_offload_key_position(key, position)
    manager.on_new_request(request)
    found = _found(manager, keys, request)
    manager.prepare_load(found, request)
    manager.complete_load(found, request)
    trigger = StoreTrigger.ON_COMPUTE
    if stored := manager.prepare_store(keys[len(found) :], request, trigger=trigger):
        manager.complete_store(stored.keys_to_store, request, trigger=trigger)
    manager.on_request_finished(request)
    return len(found)


def _hits(traces: str, pool: int, policy: str) -> list[int]:
    hits = []
    for trace in json.loads(Path(traces).read_text()):
        manager = CPUOffloadingManager(pool, policy)
        hits.append(sum(_serve_request(manager, _keys(prompt)) for prompt in trace))
    return hits


def _commands(traces: str, pool: int, chain: int) -> dict[str, Callable[[], object]]:
    manager = CPUOffloadingManager(chain)
    _serve_request(manager, _keys(range(chain)))

    def lookup() -> float:
        return timed(partial(_found, manager, _keys(range(chain)), ReqContext("lookup")))

    return {"lookup": lookup, **{p: partial(_hits, traces, pool, p) for p in ("lru", "arc")}}


if __name__ == "__main__":
    serve(_commands)
