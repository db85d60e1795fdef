"""The metrics that are read from the daemon's state at each scrape."""

import asyncio
import concurrent.futures
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from kvd.daemon.node import Node
from kvd.daemon.observe.disk_metrics import disk_metrics
from kvd.daemon.observe.health import Health
from kvd.daemon.observe.tenant_metrics import tenant_metrics
from kvd.daemon.rpc.status import VERSION
from kvd.daemon.tenant_usage import tenant_usage
from kvd.daemon.workers.fd_socket import FdServer
from kvd.system.units import plain

_MAX_MODELS = 20
_MAX_LABEL = 200
_LOOP_TIMEOUT = 2.0


class NodeCollector(Collector):
    """Collects the metrics of the pool, the disk, the leases and the workers.

    A scrape runs on another thread, so they are read on the event loop, where they add up.
    """

    def __init__(self, node: Node, fd_server: FdServer, health: Health) -> None:
        self._node, self._fd_server, self._health = node, fd_server, health
        self._loop = asyncio.get_running_loop()
        self._recovered = sum(blocks for blocks, _ in node.store.stored().values())
        self._latest = list(self._snapshot())

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        fresh: concurrent.futures.Future[list[Metric]] = concurrent.futures.Future()
        try:
            self._loop.call_soon_threadsafe(lambda: fresh.set_result(list(self._snapshot())))
            self._latest = fresh.result(_LOOP_TIMEOUT)
        except (concurrent.futures.TimeoutError, RuntimeError):
            pass  # The loop is stuck or closed, and the scrape must still say so.
        yield from self._latest
        yield GaugeMetricFamily(
            "kvd_healthy", "1 unless the daemon is stuck or stopping.", not self._health.problem()
        )
        yield GaugeMetricFamily(
            "kvd_copy_stalled_seconds",
            "How long the slowest copy has made no progress.",
            self._node.memories.stuck_for(),
        )

    def _snapshot(self) -> Iterator[Metric]:
        store, leases = self._node.store, self._node.leases
        states, stored = store.usage()._asdict(), store.stored()
        capacity = states.pop("capacity")
        for name, text, value in (
            ("pool_capacity_bytes", "The pool's size.", capacity),
            ("pool_used_bytes", "Bytes that are not free.", capacity - states["free"]),
            ("pool_blocks", "Blocks in the pool.", sum(blocks for blocks, _ in stored.values())),
            ("pool_recovered_blocks", "Blocks that were in the pool at start.", self._recovered),
            ("leases", "Leases that are live.", len(leases.live)),
            ("leased_bytes", "Bytes that leases hold.", leases.leased_bytes),
            ("lease_limit_bytes", "The most that leases may hold.", self._node.lease_limit),
        ):
            yield GaugeMetricFamily(f"kvd_{name}", text, value)
        yield CounterMetricFamily("kvd_leases_expired", "Leases that ran out.", leases.expired)
        yield CounterMetricFamily("kvd_evictions", "Blocks that made room.", store.evictions)
        yield CounterMetricFamily(
            "kvd_declined_blocks", "Blocks of saves that were not worth their room.", store.declined
        )
        yield HistogramMetricFamily(
            "kvd_evicted_age_seconds",
            "Time from a block's last use to its eviction.",
            *store.evicted_ages(),
        )
        yield _labelled("kvd_build_info", "The daemon's version.", "version", {VERSION: 1})
        yield _labelled("kvd_pool_state_bytes", "The pool's bytes, by state.", "state", states)

        workers = Counter({"shared": 0, "staged": 0, "cuda-ipc": 0, "cuda-vmm": 0})
        workers.update(worker.status.path for worker in self._fd_server.attachments)
        del workers[""]  # still attaching
        yield _labelled("kvd_workers", "Attachments, by their path.", "path", workers)

        models: Counter[str] = Counter()
        for space, (_, size) in stored.items():
            models[space.model_name] += size
        labels: Counter[str] = Counter()
        for rank, (name, size) in enumerate(models.most_common()):
            labels[plain(name, _MAX_LABEL) if rank < _MAX_MODELS else "(other)"] += size
        yield _labelled("kvd_model_stored_bytes", "Stored bytes, by model.", "model", labels)
        yield from tenant_metrics(tenant_usage(self._node, self._fd_server.attachments))
        if self._node.disk:
            yield from disk_metrics(self._node.disk)


def _labelled(name: str, text: str, label: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
