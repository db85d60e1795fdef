"""The metrics that are counted as things happen. Those read at a scrape are in collector.py."""

from functools import cache

from prometheus_client import Counter, Histogram, disable_created_metrics

from kvd import errors

disable_created_metrics()

_CAUSES: dict[type, str] = {
    errors.InvalidRequest: "invalid_request",
    errors.Miss: "miss",
    errors.PoolFull: "pool_full",
    errors.Unavailable: "unavailable",
    errors.PullFailed: "pull_failed",
}
_TRANSFERS = ("put", "get", "pull")
_CALLS: tuple[str, ...] = (
    "attach",
    "lookup",
    "lease",
    "renew",
    "release",
    "remove",
    "status",
    "clear",
)
_CALLS += ("watch", "locate", "retain", "unretain", "flush", "describe", "report")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)

_TRANSFER_BYTES = Counter("kvd_transfer_bytes", "Bytes moved into or out of the pool.", ["op"])
_PATH_BYTES = Counter("kvd_path_bytes", "Bytes moved, by the way they took.", ["op", "path"])
_TRANSFER_SECONDS = Histogram(
    "kvd_transfer_seconds",
    "Time from a request to its last byte.",
    ["op", "path"],
    buckets=(0.0001, 0.00025, 0.0005, *_SECONDS, 30),
)
_LOOKUP_TOKENS = Counter(
    "kvd_lookup_tokens", "Tokens that were asked for, also those that an engine had.", ["result"]
)
_HITS, _MISSES = _LOOKUP_TOKENS.labels("hit"), _LOOKUP_TOKENS.labels("miss")
_FAILURES = Counter("kvd_failures", "Requests that failed.", ["op", "cause"])
LOOP_LAG = Histogram(
    "kvd_loop_lag_seconds", "How late the event loop's heartbeat ran.", buckets=_SECONDS
)

# A counter that first appears at 1 shows no increase, and an alert would miss it.
for _op in _TRANSFERS:
    _TRANSFER_BYTES.labels(_op)
for _op in (*_TRANSFERS, *_CALLS):
    for _cause in (*_CAUSES.values(), "internal"):
        _FAILURES.labels(_op, _cause)


@cache
def _series(op: str, path: str) -> tuple[Counter, Counter, Histogram]:
    by_path = _PATH_BYTES.labels(op, path), _TRANSFER_SECONDS.labels(op, path)
    return _TRANSFER_BYTES.labels(op), *by_path


def transferred(op: str, path: str, size: int, seconds: float) -> None:
    total, by_path, latency = _series(op, path)
    total.inc(size)
    by_path.inc(size)
    latency.observe(seconds)


def looked_up(hit_tokens: int, missed_tokens: int) -> None:
    _HITS.inc(hit_tokens)
    _MISSES.inc(missed_tokens)


def failed(op: str, error: BaseException) -> None:
    _FAILURES.labels(op, _CAUSES.get(type(error), "internal")).inc()
