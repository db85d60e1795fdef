"""Replays each generated workload through a daemon, beside other eviction policies."""

import sys
from collections.abc import Mapping, Sequence
from statistics import fmean

from kvd.bench import trace
from kvd.bench.workloads import WORKLOADS, generate

_POOLS = (512, 1024, 2048, 4096)
_REQUESTS = 4000


def run(
    pools: Sequence[int] = (), requests: int = _REQUESTS, seed: int = 0, plain_puts: bool = False
) -> dict[str, list[trace.Row]]:
    pools = trace.checked(pools) or _POOLS
    results = {}
    for number, name in enumerate(WORKLOADS, 1):
        print(f"workload {number} of {len(WORKLOADS)}: {name}", file=sys.stderr)
        results[name] = [
            trace.compare(generate(name, pool, requests, seed), pool, plain_puts) for pool in pools
        ]
    return results


def table(results: Mapping[str, Sequence[trace.Row]]) -> str:
    """A line for each workload and pool, and then the means for each pool."""
    named = [(name, row) for name, rows in results.items() for row in rows]
    for rows in zip(*results.values(), strict=True):
        _, *shares = zip(*rows, strict=True)
        named.append(("mean", trace.Row(rows[0].blocks, *map(fmean, shares))))
    names = ["workload", *(name for name, _ in named)]
    lines = trace.table([row for _, row in named]).splitlines()
    return "\n".join(f"{name:<10}{line}" for name, line in zip(names, lines, strict=True))
