"""What Prometheus scrapes."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvd.store.index import Store

_TRANSFER_BYTES = Counter("kvd_transfer_bytes", "Bytes moved into or out of the pool.", ["op"])
_TRANSFER_SECONDS = Histogram(
    "kvd_transfer_seconds", "Time from a request to its last byte.", ["op", "path"]
)
_LOOKUP_TOKENS = Counter("kvd_lookup_tokens", "Tokens that were asked for.", ["result"])
_FAILURES = Counter("kvd_failures", "Requests that failed.", ["op", "cause"])
for _op in ("put", "get", "pull"):
    _TRANSFER_BYTES.labels(_op)


def transferred(op: str, path: str, size: int, seconds: float) -> None:
    _TRANSFER_BYTES.labels(op).inc(size)
    _TRANSFER_SECONDS.labels(op, path).observe(seconds)


def looked_up(hit_tokens: int, missed_tokens: int) -> None:
    _LOOKUP_TOKENS.labels("hit").inc(hit_tokens)
    _LOOKUP_TOKENS.labels("miss").inc(missed_tokens)


def failed(op: str, error: BaseException) -> None:
    _FAILURES.labels(op, type(error).__name__).inc()


class _PoolCollector(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        usage = self._store.usage()
        yield GaugeMetricFamily("kvd_pool_capacity_bytes", "The pool's size.", usage.capacity)
        yield GaugeMetricFamily(
            "kvd_pool_used_bytes", "Bytes that are not free.", usage.capacity - usage.free
        )


def watch(store: Store) -> None:
    REGISTRY.register(_PoolCollector(store))
