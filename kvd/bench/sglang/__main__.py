"""Measures the connector through HTTP, with real `sglang serve` processes on this machine's CPU."""

import argparse
import itertools
import json
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.bench.sglang.servers import KVD, Server, kvd_environment
from kvd.bench.vllm.setup import expect

HICACHE = "HiCache, file"
HICACHE_FLAGS = [
    "--enable-hierarchical-cache",
    "--hicache-storage-backend=file",
    "--hicache-storage-prefetch-policy=wait_complete",
    "--hicache-io-backend=direct",
    "--hicache-mem-layout=layer_first",
    "--page-size=64",
]
_seeds = itertools.count()


def new_prompt(tokens: int) -> list[int]:
    return random.Random(next(_seeds)).choices(range(100, 700), k=tokens)


def first_token(server: Server, prompt: list[int]) -> tuple[float, dict[str, Any]]:
    """The milliseconds that it took, and the reply."""
    began = time.perf_counter()
    reply = server.complete(prompt, 1)
    return 1e3 * (time.perf_counter() - began), reply


def hit(servers: dict[str, Server], tokens: int, rounds: int) -> list[Result]:
    """The time to the first token of a new prompt, and of the same once only the store has it.

    The engine's own hit on as many tokens is the best that any store could do.
    """
    times: dict[str, list[float]] = {name: [] for name in ("cold", "own", *servers)}
    stored = (tokens - 1) // 128 * 128
    for _ in range(1 + rounds):  # the first warms up
        prompt = new_prompt(tokens)
        for name, server in servers.items():
            took, first = first_token(server, prompt)
            if name == "plain":
                times["cold"].append(took)
                own = prompt[:stored] + [99] * (tokens - stored)
                times["own"].append(first_token(server, own)[0])
                continue
            time.sleep(0.5)  # for the save
            server.forget()
            took, second = first_token(server, prompt)
            times[name].append(took)
            expect(f"{name}'s token", second["output_ids"], first["output_ids"])
            expect(f"{name}'s hit", second["meta_info"]["cached_tokens"] >= stored, True)
    ms = {name: median(taken[1:]) for name, taken in times.items() if taken}
    title = f"SGLang first token, {tokens} tokens"
    rivals = {"the engine's own hit": ms["own"]} | {n: ms[n] for n in ms if n == HICACHE}
    return [Result(f"{title}, computed", ms["cold"], "a hit", ms["kvd"], "ms")] + [
        Result(f"{title}, a hit", ms["kvd"], name, took, "ms") for name, took in rivals.items()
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
    ours, title = median(rates.pop("kvd")[1:]), "SGLang throughput, all misses"
    return [Result(title, ours, name, median(rate[1:]), "tok/s") for name, rate in rates.items()]


BENCHMARKS = {"hit": hit, "miss": miss}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kvd.bench.sglang", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2000, help="in each prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hicache", action="store_true", help="compare with HiCache on files")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()!r}; choose from {list(BENCHMARKS)}")
    if args.tokens <= 128 or args.rounds < 1:
        parser.error("give more than 128 --tokens, which is one block, and at least one round")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # SGLang starts far sooner with its bytecode
    results = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvd-")))
        daemon = stack.enter_context(local_daemon(pool_size="1GiB"))
        kinds = {"plain": ([], {}), "kvd": ([KVD], kvd_environment(daemon.socket))}
        if args.hicache:
            files = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "files")}
            kinds[HICACHE] = HICACHE_FLAGS, files
        size = f"--max-total-tokens={4 * args.tokens + 1024}"
        servers = {
            name: stack.enter_context(Server(args.model, folder / name, [size, *flags], env))
            for name, (flags, env) in kinds.items()
        }
        for server in servers.values():
            server.ready()
        for name in args.names or BENCHMARKS:
            for result in BENCHMARKS[name](servers, args.tokens, args.rounds):
                results.append(result)
                print(result.line(), file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps([result.fields() for result in results]))


if __name__ == "__main__":
    main()
