"""Hits with a small pool and a large disk, beside a pool as large as both."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

from kvd.bench.report import Judged, Result
from kvd.bench.trace import replay
from kvd.bench.trace_baselines import Trace

_POOL, _DISK = 128, 2048  # blocks


def run(folder: Path) -> Iterator[Judged]:
    trace = conversations(2000)
    total = sum(map(len, trace)) / 100
    tiers, one_pool = replay(trace, _POOL, _DISK, folder), replay(trace, _POOL + _DISK)
    name = f"hits, {_POOL} blocks of pool and {_DISK:,} of disk"
    yield Judged(Result(name, tiers / total, "one pool of both", one_pool / total, "%"), 0.95)


def conversations(requests: int) -> Trace:
    """Made-up chats: each has one of a few system prompts, grows by turns, and is slowly forgotten.

    They are several times the disk, so that its eviction decides.
    """
    rng, blocks = random.Random(0), itertools.count()

    def new(most: int) -> list[int]:
        return list(itertools.islice(blocks, rng.randint(1, most)))

    prompts = [new(4) for _ in range(8)]
    trace: list[list[int]] = []
    for _ in range(requests):
        turns_ago = int(rng.lognormvariate(4.5, 1)) + 1
        goes_on = rng.random() < 0.6 and turns_ago <= len(trace) and len(trace[-turns_ago]) < 64
        trace.append(trace[-turns_ago] + new(4) if goes_on else rng.choice(prompts) + new(24))
    return trace
