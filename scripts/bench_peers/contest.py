"""Times kvd and a peer in turn, and keeps each peer's best set-up."""

import statistics
from collections.abc import Callable, Iterable, Mapping

from kvd.bench.report import Result
from scripts.bench_peers.errors import BenchFailed

_ROUNDS = 15


def speeds(timers: Mapping[str, Callable[[], float]], size: int) -> dict[str, float]:
    """The median GB/s of each, after one round of warming up. A timer returns its seconds."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_ROUNDS + 1)][1:]
    return {name: size / statistics.median(one[name] for one in rounds) / 1e9 for name in timers}


def best(set_ups: Iterable[Result]) -> Result:
    return max(set_ups, key=lambda result: result.baseline)


def require_right_bytes(name: str, right: bool) -> None:
    if not right:
        raise BenchFailed(f"{name} gave back wrong bytes, so the run does not count")
