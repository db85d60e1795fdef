"""The three measurements. Each takes turns with its baseline, and checks that it did the work."""

import itertools
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from kvd.bench.local_daemon import free_address, local_daemon
from kvd.bench.report import Result
from kvd.bench.vllm.servers import Server

LOADED = "vllm:external_prefix_cache_hits_total"
POOL = "2GiB"


@dataclass
class Setup:
    model: str
    tokens: int
    rounds: int
    logs: Path
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def prompt(self, tokens: int | None = None) -> list[int]:
        """One that no engine has seen."""
        return random.Random(next(self._numbers)).choices(range(100, 700), k=tokens or self.tokens)

    def serve(self, connector: dict[str, Any] | None) -> Server:
        flags = ["--enforce-eager", "--dtype=float32", f"--max-model-len={self.tokens + 48}"]
        flags += [f"--kv-cache-memory-bytes={512 << 20}", "--gpu-memory-utilization=0.05"]
        return Server(self.model, connector, self.logs / str(next(self._numbers)), flags)


def hit(setup: Setup) -> list[Result]:
    """The time to the first token of a new prompt, and of the same once only kvd has it."""
    with local_daemon(pool_size=POOL) as daemon, setup.serve(_kvd(daemon.socket)) as server:
        cold, warm = [], []
        for _ in range(1 + setup.rounds):  # the first warms up
            prompt = setup.prompt()
            seconds, first = _timed(server.ready(), prompt, 1)
            cold.append(seconds)
            time.sleep(0.5)  # for the save
            server.forget()
            seconds, second = _timed(server, prompt, 1)
            warm.append(seconds)
            _expect("the token after a hit", second, first)
        blocks = (setup.tokens - 1) // 128 * (1 + setup.rounds)
        _expect("the tokens loaded", server.metric(LOADED), blocks * 128)
    name = f"vLLM first token, {setup.tokens} tokens, computed"
    return [Result(name, 1e3 * median(cold[1:]), "a hit", 1e3 * median(warm[1:]), "ms")]


def miss(setup: Setup) -> list[Result]:
    """Throughput on prompts that are all new, four at a time, with kvd and with no connector."""
    length, count, batch = max(setup.tokens // 4, 129), 16, 4
    with (
        local_daemon(pool_size=POOL) as daemon,
        setup.serve(_kvd(daemon.socket)) as with_kvd,
        setup.serve(None) as without,
        ThreadPoolExecutor(batch) as pool,
    ):
        rates: dict[Server, list[float]] = {with_kvd.ready(): [], without.ready(): []}
        for turn in range(1 + 2 * setup.rounds):
            prompts = [setup.prompt(length) for _ in range(batch)]
            for server in list(rates)[:: -1 if turn % 2 else 1]:
                began = time.perf_counter()
                list(pool.map(server.complete, prompts, [count] * batch))
                rates[server].append(batch * (length + count) / (time.perf_counter() - began))
        _expect("the tokens loaded", with_kvd.metric(LOADED), 0)
        _expect("failed saves", with_kvd.metric("vllm:kvd_failed_saves_total"), 0)
        _expect("saving", with_kvd.metric("vllm:kvd_saves_total") >= batch * setup.rounds, True)
    ours, theirs = (median(rate[1:]) for rate in rates.values())
    return [Result("vLLM throughput, all misses", ours, "no connector", theirs, "tok/s")]


def handoff(setup: Setup) -> list[Result]:
    """From prefill's response to decode's first token."""
    with ExitStack() as stack:
        near = stack.enter_context(local_daemon(pool_size=POOL, peer_listen=free_address()))
        far = stack.enter_context(local_daemon(pool_size=POOL))
        connectors = [
            _kvd(near.socket, "kv_producer"),
            _kvd(near.socket, "kv_consumer"),
            _kvd(far.socket, "kv_consumer"),
            _nixl("kv_producer"),
            _nixl("kv_consumer"),
        ]
        servers = [stack.enter_context(setup.serve(connector)) for connector in connectors]
        prefill, beside, apart, *nixl = (server.ready() for server in servers)
        times: dict[tuple, list[float]] = {(prefill, beside): [], (prefill, apart): []}
        times[tuple(nixl)] = []
        for turn in range(1 + setup.rounds):
            for (source, decode), seconds in times.items():
                # The first turn only connects and compiles, which a short prompt does too.
                seconds.append(_hand_off(source, decode, setup.prompt(None if turn else 200)))
    one, two, theirs = (1e3 * median(seconds[1:]) for seconds in times.values())
    return [
        Result(f"vLLM hand-off, {setup.tokens} tokens, {where}", ms, "NixlConnector", theirs, "ms")
        for where, ms in [("one daemon", one), ("two daemons", two)]
    ]


def _hand_off(prefill: Server, decode: Server, prompt: list[int]) -> float:
    before = decode.metric(LOADED)
    params = {"do_remote_decode": True, "do_remote_prefill": False}
    reply = prefill.complete(prompt, 1, kv_transfer_params=params)
    seconds, token = _timed(decode, prompt, 1, kv_transfer_params=reply["kv_transfer_params"])
    _expect("decode's token", token, reply["choices"][0]["token_ids"])
    _expect("loading all the prompt", decode.metric(LOADED) - before >= len(prompt) - 1, True)
    time.sleep(0.5)  # for either side to tidy up
    return seconds


def _timed(server: Server, prompt: list[int], count: int, **fields: Any) -> tuple[float, list[int]]:
    began = time.perf_counter()
    reply = server.complete(prompt, count, **fields)
    return time.perf_counter() - began, reply["choices"][0]["token_ids"]


def _expect(what: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise RuntimeError(f"the run does not count: {what} gave {found}, not {expected}")


def _kvd(socket: str, role: str = "kv_both") -> dict[str, Any]:
    extra = {"socket": socket}
    return {"kv_connector": "KvdConnector", "kv_role": role, "kv_connector_extra_config": extra}


def _nixl(role: str) -> dict[str, Any]:
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
