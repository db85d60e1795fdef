"""A pause, beside its limit."""

import statistics

from kvd.bench.report import Result

_LIMIT_MS = 10


def pause_result(name: str, seconds: list[float]) -> Result:
    """`seconds` has the longest pause of each round."""
    took = statistics.median(seconds) * 1e3
    return Result(f"longest pause: {name}", took, "the limit", _LIMIT_MS, "ms")
