"""What a hit saves and a miss costs. Each takes turns with its baseline."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.bench.vllm.servers import Server
from kvd.bench.vllm.setup import LOADED, POOL, Setup, expect, first_token, kvd_connector


def hit(setup: Setup) -> list[Result]:
    """The time to the first token of a new prompt, and of the same once only kvd has it."""
    with (
        local_daemon(pool_size=POOL) as daemon,
        setup.serve(kvd_connector(daemon.socket)) as server,
    ):
        cold, warm = [], []
        for _ in range(1 + setup.rounds):  # the first warms up
            prompt = setup.prompt()
            seconds, first = first_token(server.ready(), prompt)
            cold.append(seconds)
            time.sleep(0.5)  # for the save
            server.forget()
            seconds, second = first_token(server, prompt)
            warm.append(seconds)
            expect("the token after a hit", second, first)
        blocks = (setup.tokens - 1) // 128 * (1 + setup.rounds)
        expect("the tokens loaded", server.metric(LOADED), blocks * 128)
    name = f"vLLM first token, {setup.tokens} tokens, computed"
    return [Result(name, 1e3 * median(cold[1:]), "a hit", 1e3 * median(warm[1:]), "ms")]


def miss(setup: Setup) -> list[Result]:
    """Throughput on prompts that are all new, four at a time, with kvd and with no connector."""
    length, count, batch = max(setup.tokens // 4, 129), 16, 4
    with (
        local_daemon(pool_size=POOL) as daemon,
        setup.serve(kvd_connector(daemon.socket)) as with_kvd,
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
        expect("the tokens loaded", with_kvd.metric(LOADED), 0)
        expect("failed saves", with_kvd.metric("vllm:kvd_failed_saves_total"), 0)
        expect("saving", with_kvd.metric("vllm:kvd_saves_total") >= batch * setup.rounds, True)
    ours, theirs = (median(rate[1:]) for rate in rates.values())
    return [Result("vLLM throughput, all misses", ours, "no connector", theirs, "tok/s")]
