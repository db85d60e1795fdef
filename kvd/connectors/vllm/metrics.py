"""The connector's counters, in vLLM's log and at its /metrics."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvd.connectors.vllm.keys.bypasses import CAUSES

BYPASSES = "bypasses:"  # with a cause after it, as a name in `Stats`
COUNTERS = {
    "lookups": "Requests that were looked up in kvd.",
    "hits": "Requests for which kvd had tokens that the engine lacked.",
    "loads": "Loads that succeeded.",
    "loaded_tokens": "Tokens that were loaded in place of prefill.",
    "failed_loads": "Loads that failed, and were recomputed.",
    "saves": "Saves that succeeded.",
    "failed_saves": "Saves that failed.",
    "verified_blocks": "Stored blocks that were compared with what the engine computed.",
    "mismatched_blocks": "Of those, the ones that differed by more than rounding.",
    "missed_handoffs": "Requests that asked for a hand-off, and went without.",
    "hints": "Actions in requests' kv_hints that were followed.",
    "ignored_hints": "Actions in requests' kv_hints that were malformed or unknown.",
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
        bypasses = self._counter_cls(
            "vllm:kvd_bypasses",
            "Requests whose KV was not shared, because its keys were in doubt.",
            [*self._labelnames, "cause"],
        )
        for engine, labels in self.per_engine_labelvalues.items():
            for cause in CAUSES:
                self._counters[BYPASSES + cause, engine] = bypasses.labels(*labels, cause)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(count)
