"""The connector's counters, in vLLM's log and at its /metrics."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

COUNTERS = {
    "lookups": "Requests that were looked up in kvd.",
    "hits": "Requests for which kvd had tokens that the engine lacked.",
    "loads": "Loads that succeeded.",
    "loaded_tokens": "Tokens that were loaded in place of prefill.",
    "failed_loads": "Loads that failed, and were recomputed.",
    "saves": "Saves that succeeded.",
    "failed_saves": "Saves that failed.",
}


@dataclass
class Stats(KVConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return {f"kvd {name}": count for name, count in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._counters = {}
        for name, meaning in COUNTERS.items():
            counter = self._counter_cls(f"vllm:kvd_{name}", meaning, self._labelnames)
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(count)
