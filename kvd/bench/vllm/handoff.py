"""From prefill's response to decode's first token, in turns with NixlConnector.

An idle NixlConnector engine spins on a core, so the engines whose turn it is not are stopped.
"""

import time
from contextlib import ExitStack, closing
from statistics import median
from typing import NamedTuple

from kvd.bench.local_daemon import local_daemon
from kvd.bench.ports import free_address
from kvd.bench.report import Result
from kvd.bench.vllm.servers import Server
from kvd.bench.vllm.setup import LOADED, POOL, Setup, expect, first_token, kvd_connector
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_TCP = {"UCX_TLS": "tcp"}  # with it, neither side copies from the other's memory
_ROLES = ("kv_producer", "kv_consumer")
_NEW_TOKENS = 16  # Prefill has the rest of the prompt in its own cache, which makes a round short.


class _Pair(NamedTuple):
    prefill: Server
    decode: Server
    daemons: tuple[Connection, ...] = ()


def handoff(setup: Setup) -> list[Result]:
    with ExitStack() as stack:
        near = stack.enter_context(local_daemon(pool_size=POOL, peer_listen=free_address())).socket
        far = stack.enter_context(local_daemon(pool_size=POOL)).socket
        remote = stack.enter_context(local_daemon(_TCP, pool_size=POOL)).socket
        sockets = near, far, remote
        daemons = tuple(stack.enter_context(closing(Connection(s, 60))) for s in sockets)
        places = [(near, "kv_producer"), *((socket, "kv_consumer") for socket in sockets)]
        servers = [stack.enter_context(setup.serve(kvd_connector(*place))) for place in places]
        prefill, beside, apart, by_tcp = (server.ready() for server in servers)
        one = {"one daemon": _Pair(prefill, beside, daemons)}
        two = {"two daemons": _Pair(prefill, apart, daemons)}
        tcp = {"two daemons": _Pair(prefill, by_tcp, daemons)}
        prompt = setup.prompt()
        return [
            *_contests(setup, prompt, one | two, "shared memory", {}),
            *_contests(setup, prompt, tcp, "TCP", _TCP),
        ]


def _contests(
    setup: Setup, prompt: list[int], ours: dict[str, _Pair], transport: str, env: dict[str, str]
) -> list[Result]:
    """Of NixlConnector's two set-ups, the one that does best against kvd counts."""
    results: dict[str, list[Result]] = {where: [] for where in ours}
    with ExitStack() as stack:
        nixl = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
        servers = [stack.enter_context(setup.serve(nixl | {"kv_role": r}, env)) for r in _ROLES]
        theirs = _Pair(servers[0].ready(), servers[1].ready())
        for variant in ("", ", polling last"):
            if variant:
                for server in servers:
                    server.demote_spinning_threads()
            pairs = [*ours.values(), theirs]
            rounds = [_round(setup, prompt, pairs) for _ in range(1 + 3 * setup.rounds)][1:]
            *own, rival = (1e3 * median(seconds) for seconds in zip(*rounds, strict=True))
            for where, ms in zip(ours, own, strict=True):
                name = f"vLLM hand-off, {setup.tokens} tokens, {where}"
                rival_name = f"NixlConnector, {transport}{variant}"
                results[where].append(Result(name, ms, rival_name, rival, "ms"))
    return [max(found, key=lambda result: result.ratio) for found in results.values()]


def _round(setup: Setup, prompt: list[int], pairs: list[_Pair]) -> list[float]:
    everyone = {server for pair in pairs for server in (pair.prefill, pair.decode)}
    seconds = []
    for pair in pairs:
        with ExitStack() as stopped:
            for server in everyone - {pair.prefill, pair.decode}:
                stopped.enter_context(server.stopped())
            seconds.append(_hand_off(pair, prompt[:-_NEW_TOKENS] + setup.prompt(_NEW_TOKENS)))
    return seconds


def _hand_off(pair: _Pair, prompt: list[int]) -> float:
    """Neither decode nor a daemon has any of the prompt, so every byte is saved and moved."""
    prefill, decode, daemons = pair
    decode.forget()
    for daemon in daemons:
        daemon.call("Clear", pb.ClearRequest())
        expect("emptying a daemon", daemon.call("Status", pb.StatusRequest()).pool.stored_bytes, 0)
    before = decode.metric(LOADED)
    params = {"do_remote_decode": True, "do_remote_prefill": False}
    reply = prefill.complete(prompt, 1, kv_transfer_params=params)
    seconds, token = first_token(decode, prompt, kv_transfer_params=reply["kv_transfer_params"])
    expect("decode's token", token, reply["choices"][0]["token_ids"])
    expect("loading all the prompt", decode.metric(LOADED) - before >= len(prompt) - 1, True)
    time.sleep(0.3)  # for either side to tidy up
    return seconds
