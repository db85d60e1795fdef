"""Measures the connector through HTTP, with real `sglang serve` processes on this machine's CPU."""

import argparse
import itertools
import os
import random
import tempfile
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from kvd.bench.engine_arguments import parse_arguments, print_results
from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.bench.sglang.servers import KVD, Server, kvd_environment
from kvd.bench.sglang.wide_model import write_wide_model
from kvd.bench.vllm.setup import expect

_seeds = itertools.count()


def new_prompt(tokens: int) -> list[int]:
    return random.Random(next(_seeds)).choices(range(100, 700), k=tokens)


def first_token(server: Server, prompt: list[int]) -> tuple[float, dict[str, Any]]:
    """The milliseconds that it took, and the reply."""
    began = time.perf_counter()
    reply = server.complete(prompt, 1)
    return 1e3 * (time.perf_counter() - began), reply


def hit(servers: dict[str, Server], tokens: int, rounds: int) -> list[Result]:
    """The time to the first token of a new prompt, and of the same once only kvd has it.

    The engine's own hit on as many tokens is the best that any store could do.
    """
    plain, ours, stored = servers["plain"], servers["kvd"], (tokens - 1) // 128 * 128
    times = []
    for _ in range(1 + rounds):  # the first warms up
        prompt = new_prompt(tokens)
        cold, computed = first_token(plain, prompt)
        own = first_token(plain, prompt[:stored] + [99] * (tokens - stored))[0]
        ours.complete(prompt, 1)
        ours.forget()
        warm, loaded = first_token(ours, prompt)
        expect("the token after a hit", loaded["output_ids"], computed["output_ids"])
        expect("the hit", loaded["meta_info"]["cached_tokens"] >= stored, True)
        times.append((cold, own, warm))
    cold, own, warm = map(median, zip(*times[1:], strict=True))
    title = f"SGLang first token, {tokens} tokens"
    return [
        Result(f"{title}, computed", cold, "a hit", warm, "ms"),
        Result(f"{title}, a hit", warm, "the engine's own hit", own, "ms"),
    ]


def miss(servers: dict[str, Server], tokens: int, rounds: int) -> list[Result]:
    """Throughput on prompts that are all new, four at a time. The servers take turns."""
    length, count, batch = max(tokens // 4, 129), 16, 4
    rates: dict[str, list[float]] = {name: [] for name in servers}
    with ThreadPoolExecutor(batch) as pool:
        for turn in range(1 + 2 * rounds):
            prompts = [new_prompt(length) for _ in range(batch)]
            for name in list(servers)[:: -1 if turn % 2 else 1]:
                began = time.perf_counter()
                list(pool.map(servers[name].complete, prompts, [count] * batch))
                rates[name].append(batch * (length + count) / (time.perf_counter() - began))
    servers["kvd"].forget()
    saved = servers["kvd"].complete(prompts[0], 1)["meta_info"]["cached_tokens"]
    expect("saving", saved >= (length - 1) // 128 * 128, True)
    ours, theirs = (median(rates[name][1:]) for name in ("kvd", "plain"))
    return [Result("SGLang throughput, all misses", ours, "without kvd", theirs, "tok/s")]


def wide(servers: dict[str, Server], tokens: int, rounds: int) -> list[Result]:
    """`hit`, on layers as wide as those of the models that people serve."""
    results = hit(servers, tokens, rounds)
    return [one._replace(name=one.name.replace("SGLang", "SGLang wide model")) for one in results]


BENCHMARKS = {"hit": hit, "miss": miss, "wide": wide}


@contextmanager
def serving(args: argparse.Namespace, is_wide: bool) -> Iterator[dict[str, Server]]:
    """One server without kvd, and one with it."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvd-")))
        model = write_wide_model(folder / "model") if is_wide else args.model
        daemon = stack.enter_context(local_daemon(pool_size="1GiB"))
        kinds = {"plain": ([], {}), "kvd": ([KVD], kvd_environment(daemon.socket))}
        size = f"--max-total-tokens={4 * args.tokens + 1024}"
        servers = {
            name: stack.enter_context(Server(model, folder / name, [size, *flags], env))
            for name, (flags, env) in kinds.items()
        }
        yield {name: server.ready() for name, server in servers.items()}


def main() -> None:
    args = parse_arguments("sglang", __doc__, BENCHMARKS)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # SGLang starts far sooner with its bytecode
    with closing(_measured(args)) as results:  # so that the servers end, whatever happens
        print_results(results, args.json)


def _measured(args: argparse.Namespace) -> Generator[Result, None, None]:
    for is_wide, names in itertools.groupby(args.names or BENCHMARKS, "wide".__eq__):
        with serving(args, is_wide) as servers:
            for name in names:
                yield from BENCHMARKS[name](servers, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
