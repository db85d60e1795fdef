"""The table's rows: which results they show, and the ratio that each must reach."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from kvd.bench.report import Result


class Target(NamedTuple):
    part: str
    name: str  # a shell pattern, as is the next
    baseline_name: str
    at_least: float = 0
    at_most: float = math.inf

    def allows(self, ratio: float) -> bool:
        return self.at_least <= ratio <= self.at_most


class Row(NamedTuple):
    target: Target
    result: Result | None

    @property
    def judged(self) -> bool:
        return self.target.at_least > 0 or self.target.at_most < math.inf

    @property
    def met(self) -> bool:
        return self.result is not None and self.target.allows(self.result.ratio)


TARGETS = [
    Target("copies", "put, NHD to HND", "memcpy on * threads", at_least=0.8),
    Target("copies", "get, HND to NHD", "memcpy on * threads", at_least=0.8),
    Target("node", "eight ranks at once*", "memcpy on * threads", at_least=0.9),
    Target("copies", "TP1 to DCP2*: get", "memcpy", at_least=1),
    Target("copies", "put *, waiting for each layer", "one call", at_most=1.3),
    Target("stores", "* without the permute", "Mooncake Store", at_least=1.5),
    Target("stores", "* without the permute", "LMCache*"),
    # Twice the faster of the two is twice each.
    Target("stores", "put with the permute", "Mooncake Store*", at_least=2),
    Target("stores", "put with the permute", "LMCache*", at_least=2),
    Target("stores", "get with the permute", "Mooncake Store*", at_least=2),
    Target("stores", "get with the permute", "LMCache*", at_least=2),
    Target("pulls", "pull over TCP, 32 KiB pieces", "Mooncake*", at_least=1.5),
    Target("pulls", "pull over TCP, 256 KiB pieces", "Mooncake*", at_least=1.5),
    Target("pulls", "pull over TCP, 2 MiB pieces", "Mooncake*", at_least=1.5),
    Target("handoff", "vLLM hand-off*one daemon", "NixlConnector, shared memory*", at_most=1),
    Target("handoff", "vLLM hand-off*two daemons", "NixlConnector, TCP*", at_most=1),
    Target("handoff", "vLLM hand-off*two daemons", "NixlConnector, shared memory*", at_most=1),
    Target("agents", "* first token with *", "no cache"),
    Target("offloading", "*", "OffloadingConnector*"),
    Target("latency", "lookup of 2,048 keys", "an empty call", at_most=2),
    Target("scale", "lookup * among a million blocks", "among a tenth*", at_most=1.3),
    Target("scale", "put * among a million blocks", "among a tenth*", at_most=1.3),
    Target("latency", "get of one * block", "an empty call", at_most=1.5),
    Target("latency", "p99 of a one-block get*", "when idle", at_most=2),
    Target("scale", "index, for each block", "the limit", at_most=1),
    Target("scale", "slowest empty call*", "the limit", at_most=1),
    Target("node", "longest pause*", "the limit", at_most=1),
]


def rows(results: Mapping[str, Sequence[Result]]) -> list[Row]:
    """A target that no result matches keeps a row, so that none drops out unseen."""
    table = []
    for target in TARGETS:
        matches = [
            Row(target, result)
            for result in results.get(target.part, ())
            if fnmatchcase(result.name, target.name)
            and fnmatchcase(result.baseline_name, target.baseline_name)
        ]
        table += matches or [Row(target, None)]
    return table
