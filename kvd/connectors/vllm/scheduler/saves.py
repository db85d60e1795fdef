"""Decides what to save in each step, and holds those pages until every rank has answered."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from kvd.connectors.vllm.messages import Copy, Plan
from kvd.connectors.vllm.scheduler import block_tables
from kvd.connectors.vllm.scheduler.pins import Pins
from kvd.connectors.vllm.scheduler.request_state import Tracked


@dataclass
class _Save:
    owner: Tracked
    began: float
    ranks: int  # that have yet to answer
    succeeded: bool = True


class Saves:
    def __init__(self, plan: Plan, pins: Pins, ranks: int, timeout: float, counts: Counter):
        self._plan, self._pins, self._ranks, self._timeout = plan, pins, ranks, timeout
        self._counts = counts
        self._size = plan.model.block_tokens
        spans = [table.span for table in plan.tables.values() if not table.state]
        self._blocks_per_key = max(sum(self._size // span for span in spans), 1)
        self._numbers = itertools.count()
        self.open: dict[int, _Save] = {}

    @property
    def age(self) -> float:
        """Of the oldest save in flight."""
        return next((time.monotonic() - save.began for save in self.open.values()), 0.0)

    @property
    def will_free_pages(self) -> bool:
        return self.age <= self._timeout and self._pins.would_free(self.open)

    def plan(
        self, tracked: Tracked, scheduled: int, offers: list[Any], blocks_of: Any
    ) -> list[Copy]:
        """The copies that can start once this step has computed `scheduled` more tokens."""
        request = tracked.request
        computed = request.num_computed_tokens + scheduled
        if not tracked.has_run:
            tracked.has_run = True
            tracked.borrows_kv = request.num_computed_tokens > tracked.hit and not tracked.promise
        if tracked.borrows_kv:  # a sibling's load may yet fail in this step, and spoil its KV
            computed = request.num_computed_tokens - request.num_in_flight_tokens
        # Tokens past `num_tokens` are drafts, which may be rejected.
        known = min(computed, request.num_tokens - tracked.chain.lookahead)
        copies = self._plan_states(tracked, offers, known) if offers else []
        if known // self._size > tracked.saved or tracked.promised_keys:
            # Older releases show no manager, but their lists of blocks grow in place.
            blocks = (blocks_of(request.request_id) if blocks_of else tracked.blocks).blocks
            copies += self._plan_pages(tracked, blocks, known, computed)
        return copies

    def _plan_pages(
        self, tracked: Tracked, blocks: block_tables.Blocks, known: int, computed: int
    ) -> list[Copy]:
        """After this step, `computed` tokens have KV, and the keys of `known` of them are known."""
        end = known // self._size
        if not (tracked.promise and self._daemon_answers()):  # a hand-off is of no use in part
            room = max(self._pins.cap - self._pins.count, 0)
            end = min(end, tracked.saved + room // self._blocks_per_key)
        copies = []
        if end > tracked.saved:
            keys = tracked.chain.keys(end * self._size)
            copies = block_tables.saves(self._plan, blocks, keys, tracked.saved, end * self._size)
            tracked.saved = end
        keys, tokens = tracked.promised_keys, tracked.handoff_tokens
        if keys and computed >= tokens:
            tracked.promised_keys = []
            if self._daemon_answers():
                first = min(tracked.saved, tokens // self._size)
                copies += block_tables.saves(self._plan, blocks, keys, first, tokens)
                copies += block_tables.states(self._plan, blocks, keys[-1], tokens)
        return copies

    def _plan_states(self, tracked: Tracked, offers: list[Any], known: int) -> list[Copy]:
        """The running state changes in place, so only the snapshots that vLLM offers are saved."""
        return [
            Copy(table, tracked.chain.keys(tokens)[-1:], [block])
            for table, block, tokens in offers
            if tokens % self._size == 0 and tokens <= known and self._pins.count < self._pins.cap
        ]

    def start(self, tracked: Tracked, copies: list[Copy]) -> int:
        number = next(self._numbers)
        self._pins.hold(number, (block for copy in copies for block in copy.blocks))
        self.open[number] = _Save(tracked, time.monotonic(), self._ranks)
        tracked.open_saves += 1
        return number

    def answer(self, number: int, succeeded: bool) -> Tracked | None:
        """Take one rank's answer. Returns the save's request if that was the last."""
        save = self.open[number]
        save.ranks -= 1
        save.succeeded &= succeeded
        if save.ranks:
            return None
        del self.open[number]
        self._pins.release(number)
        self._counts["saves" if save.succeeded else "failed_saves"] += 1
        save.owner.open_saves -= 1
        return save.owner

    def _daemon_answers(self) -> bool:
        """Hand-offs may pass the cap, but not while an earlier save is overdue."""
        return self.age <= self._timeout or self._pins.count < self._pins.cap
