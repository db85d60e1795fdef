"""The scheduler's half of `verify`: it picks hits that the engine computes anyway, and has the
workers compare their pages with the stored blocks. `comparison` is the workers' half.
"""

import itertools
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvd.connectors.common.logs import log
from kvd.connectors.vllm.messages import Check, Plan, Rule, Verdict
from kvd.connectors.vllm.scheduler.copies.pins import Pins


@dataclass
class _Hit:
    request: Any
    keys: list[bytes]
    done: int  # leading keys that need no check, or have one


@dataclass
class _OpenCheck:
    hit: _Hit
    first: int  # the index of its first key in the hit's
    verdicts: list[Verdict] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)


class Verifier:
    """Follows the hits that are verified, and holds their pages until every rank has answered."""

    def __init__(
        self, share: float, plan: Plan, pins: Pins, ranks: int, counts: Counter[str]
    ) -> None:
        self._share, self._pins, self._ranks, self._counts = share, pins, ranks, counts
        self._size = plan.model.block_tokens
        self._tables = {
            n: table
            for n, table in plan.tables.items()
            if not table.state and table.rule is not Rule.HOST
        }
        self._seed = random.SystemRandom().random()
        self._numbers = itertools.count()
        self._hits: dict[str, _Hit] = {}
        self.open: dict[int, _OpenCheck] = {}

    @property
    def age(self) -> float:
        """The seconds for which the oldest check has been open."""
        return next((time.monotonic() - check.began for check in self.open.values()), 0.0)

    def takes(self, request: Any, keys: Sequence[bytes], local: int, hit: int) -> bool:
        """Whether to compute tokens `local` to `hit` in place of a load. The answer is stable."""
        if not self._share:
            return False
        lot = random.Random(f"{self._seed} {request.request_id} {request.arrival_time}").random()
        if lot < self._share:
            stored = list(keys[: hit // self._size])
            self._hits[request.request_id] = _Hit(request, stored, local // self._size)
        return lot < self._share

    def plan(self, request: Any, scheduled: int, blocks_of: Any, blocks: Any) -> list[Check]:
        """The check, if any, that can start once this step has computed `scheduled` more tokens.

        `blocks` are those of the request's admission, for versions that have no `blocks_of`.
        """
        hit = self._hits.get(request.request_id)
        if hit is None:
            return []
        per_key = sum(self._size // table.span for table in self._tables.values())
        room = (self._pins.cap - self._pins.count) // per_key
        computed = (request.num_computed_tokens + scheduled) // self._size
        indices = range(hit.done, min(computed, len(hit.keys), hit.done + room))
        if not indices:
            return []
        rows = (blocks_of(request.request_id) if blocks_of else blocks).blocks
        pages = {n: [self._blocks(n, rows[n], index) for index in indices] for n in self._tables}
        check = Check(next(self._numbers), hit.keys[hit.done :], pages)
        held = ((n, (b for key in pages[n] for b in key if b is not None)) for n in pages)
        self._pins.hold(("check", check.number), held)
        self.open[check.number] = _OpenCheck(hit, hit.done)
        hit.done = indices.stop
        return [check]

    def update(self, verdicts: Sequence[Verdict]) -> list[tuple[Any, int]]:
        """Takes verdicts. Returns each request with a mismatch, and its first dropped key."""
        dropped = []
        for verdict in verdicts:
            check = self.open[verdict.number]
            check.verdicts.append(verdict)
            if len(check.verdicts) == self._ranks:
                del self.open[verdict.number]
                self._pins.release(("check", verdict.number))
                if (index := self._conclude(check)) is not None:
                    dropped.append((check.hit.request, index))
        return dropped

    def forget(self, request_id: str) -> None:
        """Starts no more checks for a request that has ended, or whose keys no longer hold."""
        self._hits.pop(request_id, None)

    def _blocks(self, number: int, row: Sequence[Any], index: int) -> list[int | None]:
        table = self._tables[number]
        count = self._size // table.span
        # What lies before a window may have been dropped before the block was saved.
        unsure = self._size - (table.window - 1) if table.window else 0
        if table.window and table.rule is Rule.CHUNK:
            unsure = self._size - (index + 1) * self._size % table.window
        return [
            None if block.is_null or place * table.span < unsure else block.block_id
            for place, block in enumerate(row[index * count : (index + 1) * count])
        ]

    def _conclude(self, check: _OpenCheck) -> int | None:
        """Counts and logs a check's outcome. Returns the index of the first key that differs."""
        differences = [d for verdict in check.verdicts for d in verdict.differences]
        compared = {index for verdict in check.verdicts for index in verdict.compared}
        self._counts["verified_blocks"] += len(compared)
        if not differences:
            return None
        self._counts["mismatched_blocks"] += len({d.block for d in differences})
        hit, first = check.hit, min(differences)
        hit.done = len(hit.keys)  # the rest has been dropped
        request, index = hit.request, check.first + first.block
        log.error(
            "kvd: stored KV differs from what this engine computes, so earlier hits may have given "
            "wrong answers. Request %r (adapter %r, %d media items), tokens %d to %d, key %s, "
            "layer %d: off by %.3g of its norm, where rounding explains %.3g. Dropping the %d "
            "blocks from there on. "
            'Look for engines that give other weights the same "revision", and for '
            "weights that changed without a reset.",
            request.request_id,
            request.lora_request and request.lora_request.lora_name,
            len(request.mm_features),
            index * self._size,
            (index + 1) * self._size,
            hit.keys[index].hex(),
            first.layer,
            first.error,
            first.tolerance,
            len(hit.keys) - index,
        )
        return index
