"""Runs the demo's daemons and engines, and reports."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from kvd.bench.demo import workers
from kvd.bench.demo.llm import NAME
from kvd.bench.local_daemon import local_daemon
from kvd.bench.ports import free_address
from kvd.bench.scrape import scrape


def tell(days: int = 90, spoil: Callable[[torch.Tensor], torch.Tensor] | None = None) -> bool:
    """Whether the tokens are those of a run without kvd. `spoil` changes the KV before its put."""
    print("starting two daemons", flush=True)
    first, second = free_address(), free_address()
    with (
        local_daemon(pool_size="256MiB", metrics_listen=first, peer_listen=free_address()) as a,
        local_daemon(pool_size="256MiB", metrics_listen=second, peer_listen=free_address()) as b,
    ):
        print(f"prefill: loading {NAME} (the first run downloads 270 MB)", flush=True)
        ticket = _in_a_process(workers.prefill, a.socket, days, spoil)
        print("decode: loading the model", flush=True)
        cold, warm, loaded = _in_a_process(workers.decode, b.socket, days, ticket)
        sides = {"put": first, "pull": second, "get": second}
        moved = {op: _moved(address, op) for op, address in sides.items()}
    same = cold.tokens == warm.tokens
    print(f"\nwithout kvd:  {cold.text!r}\nwith kvd:     {warm.text!r}")
    print(f"greedy tokens identical: {'yes' if same else 'NO'}")
    print(
        f"time to the first token: {cold.first_token_seconds:.2f} s without kvd, "
        f"{warm.first_token_seconds:.2f} s with {loaded} tokens loaded"
    )
    print("bytes moved:", ", ".join(f"{op} {size:,}" for op, size in moved.items()))
    return same


def _in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _moved(address: str, op: str) -> int:
    return int(scrape(f"http://{address}", "kvd_transfer_bytes_total", {"op": op}))
