"""The connector's counters, in vLLM's log and at its /metrics."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvd.connectors.vllm.keys.bypasses import CAUSES
from kvd.protocol import hits

BYPASSES = "bypasses:"  # with a cause after it, as a name in `Stats`
DAEMON_UP = "daemon_up"  # the one figure that is no count; it is there when it has changed
COUNTERS = {
    "lookups": "Requests that were looked up in kvd.",
    "hits": "Requests for which kvd had tokens that the engine lacked.",
    "loads": "Loads that succeeded.",
    "loaded_tokens": "Tokens that were loaded in place of prefill.",
    "handoff_tokens": "Of those, the ones that a prefill engine handed off.",
    "failed_loads": "Loads that failed, and were recomputed.",
    "saves": "Saves that succeeded.",
    "failed_saves": "Saves that failed.",
    "verified_blocks": "Stored blocks that were compared with what the engine computed.",
    "mismatched_blocks": "Of those, the ones that differed by more than rounding.",
    "missed_handoffs": "Requests that asked for a hand-off, and went without.",
    "hints": "Actions in requests' kv_hints that were followed.",
    "ignored_hints": "Actions in requests' kv_hints that were malformed or unknown.",
}
# Each with its label, that label's values, and its meaning.
LABELLED = {
    "bypasses": (
        "cause",
        CAUSES,
        "Requests whose KV was not shared, because its keys were in doubt.",
    ),
    "hit_tokens": ("tier", hits.TIERS, "Tokens that were loaded, and that no prefill handed off."),
    "missed_tokens": ("cause", hits.CAUSES, "Tokens of whole blocks that the engine computed."),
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
        return {f"kvd {name}": count for name, count in self.data.items() if name != DAEMON_UP}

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
        for name, (label, values, meaning) in LABELLED.items():
            counter = self._counter_cls(f"vllm:kvd_{name}", meaning, [*self._labelnames, label])
            for engine, labels in self.per_engine_labelvalues.items():
                for value in values:
                    self._counters[f"{name}:{value}", engine] = counter.labels(*labels, value)
        self._up = self._gauge_cls(
            name="vllm:kvd_daemon_up",
            documentation="1 while the engine's daemons answer.",
            labelnames=self._labelnames,
            multiprocess_mode="mostrecent",  # only one of the API servers hears of a change
        )

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, count in transfer_stats_data.items():
            if name == DAEMON_UP:
                self._up.labels(*self.per_engine_labelvalues[engine_idx]).set(count)
            else:
                self._counters[name, engine_idx].inc(count)
