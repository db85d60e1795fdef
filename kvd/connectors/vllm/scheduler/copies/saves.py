"""Decides what to save in each step, and holds those pages until every rank has answered."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from kvd.connectors.vllm.keys.keys import Keys
from kvd.connectors.vllm.messages import Copy, Plan, Rule
from kvd.connectors.vllm.scheduler.copies import block_tables
from kvd.connectors.vllm.scheduler.copies.pins import Pins
from kvd.connectors.vllm.scheduler.phases import KEYED
from kvd.connectors.vllm.scheduler.request_state import RequestState


@dataclass
class _Save:
    owner: RequestState
    began: float
    ranks: int  # that have yet to answer
    succeeded: bool = True


class Saves:
    """Keeps each request's `SaveState`. Unless the engine `reuses`, only hand-offs are saved."""

    def __init__(
        self,
        plan: Plan,
        keys: Keys,
        pins: Pins,
        ranks: int,
        timeout: float,
        reuses: bool,
        counts: Counter,
    ) -> None:
        self._plan, self._pins, self._ranks, self._timeout = plan, pins, ranks, timeout
        self._keys, self._reuses, self._counts = keys, reuses, counts
        self._size = plan.model.block_tokens
        spans = [table.span for table in plan.tables.values() if not table.state]
        self._blocks_per_key = max(sum(self._size // span for span in spans), 1)
        self._numbers = itertools.count()
        self.open: dict[int, _Save] = {}

    @property
    def age(self) -> float:
        """The seconds for which the oldest save has been in flight."""
        return next((time.monotonic() - save.began for save in self.open.values()), 0.0)

    @property
    def will_free_pages(self) -> bool:
        return self.age <= self._timeout and self._pins.would_free(self.open)

    def admit(self, state: RequestState, stalled: bool) -> None:
        """Decides, from its lookup, whether a request saves and from which key on."""
        query, received = state.lookup.query, state.handoff.received
        state.save.allowed = not stalled and (query is None or query.reached_all)
        if query and not (received and received.epoch != self._keys.epoch):
            state.save.saved = min(query.count, state.lookup.tokens // self._size)

    def may_save(self, state: RequestState) -> bool:
        """Whether the request's KV is what its keys say, and anything would read it."""
        is_allowed = state.phase in KEYED and state.is_sound and state.save.allowed
        is_useful = bool(self._reuses or state.handoff.promise)
        return is_allowed and is_useful and self._keys.may_save(state.request)

    def plan(
        self, state: RequestState, scheduled: int, offers: list[Any], blocks_of: Any
    ) -> list[Copy]:
        """The copies that can start once this step has computed `scheduled` more tokens."""
        request = state.request
        computed = request.num_computed_tokens + scheduled
        if not state.save.has_run:
            state.save.has_run = True
            state.save.borrows_kv = (
                request.num_computed_tokens > state.load.hit and not state.handoff.promise
            )
        if state.save.borrows_kv:  # a sibling's load may yet fail in this step, and spoil its KV
            computed = request.num_computed_tokens - request.num_in_flight_tokens
        # Tokens past `num_tokens` are drafts, which may be rejected.
        known = min(computed, request.num_tokens - state.chain.lookahead)
        if self._plan.follows(Rule.PROMPT):
            known = min(known, request.num_prompt_tokens)
        copies = self._plan_states(state, offers, known) if offers else []
        if known // self._size > state.save.saved or state.handoff.promised_keys:
            # Older versions show no manager, but their lists of blocks grow in place.
            blocks = (blocks_of(request.request_id) if blocks_of else state.blocks).blocks
            copies += self._plan_pages(state, blocks, known, computed)
        return copies

    def _plan_pages(
        self, state: RequestState, blocks: block_tables.Blocks, known: int, computed: int
    ) -> list[Copy]:
        """The copies of pages. After this step `computed` tokens have KV, and `known` have keys."""
        end = known // self._size
        if not (
            state.handoff.promise and self._daemon_answers()
        ):  # a hand-off is of no use in part
            room = max(self._pins.cap - self._pins.count, 0)
            end = min(end, state.save.saved + room // self._blocks_per_key)
        end = block_tables.on_host(self._plan, blocks, state.save.saved, end)
        # The keys at which a hit on this prompt, its hand-off or the next turn would resume.
        prompt, unkeyed = state.request.num_prompt_tokens, max(state.chain.lookahead, 1)
        dense = range((prompt - unkeyed) // self._size - 1, prompt // self._size + 1)
        copies = []
        if end > state.save.saved:
            keys = state.chain.keys(end * self._size)
            copies = block_tables.saves(
                self._plan, blocks, keys, state.save.saved, end * self._size, dense
            )
            state.save.saved = end
        keys, tokens = state.handoff.promised_keys, state.handoff.tokens
        if keys and computed >= tokens and not self._plan.follows(Rule.HOST):
            state.handoff.promised_keys = []
            if self._daemon_answers():
                first = min(state.save.saved, tokens // self._size)
                copies += block_tables.saves(self._plan, blocks, keys, first, tokens, dense)
                copies += block_tables.states(
                    self._plan, blocks, keys[-1], tokens, handoff=True, absent=block_tables.NULL
                )
        return copies

    def _plan_states(self, state: RequestState, offers: list[Any], known: int) -> list[Copy]:
        """The copies of the snapshots that vLLM offers. The running state changes in place."""
        return [
            Copy(table, state.chain.keys(tokens)[-1:], [block])
            for table, block, tokens in offers
            if tokens % self._size == 0 and tokens <= known and self._pins.count < self._pins.cap
        ]

    def start(self, state: RequestState, copies: list[Copy]) -> int:
        """Holds the copies' pages, and returns the number of their save."""
        number = next(self._numbers)
        self._pins.hold(number, ((copy.table, copy.blocks) for copy in copies))
        self.open[number] = _Save(state, time.monotonic(), self._ranks)
        state.save.in_flight += 1
        return number

    def answer(self, number: int, succeeded: bool) -> RequestState | None:
        """Takes one rank's answer. Returns the save's request if that was the last."""
        save = self.open[number]
        save.ranks -= 1
        save.succeeded &= succeeded
        if save.ranks:
            return None
        del self.open[number]
        self._pins.release(number)
        self._counts["saves" if save.succeeded else "failed_saves"] += 1
        save.owner.save.in_flight -= 1
        return save.owner

    def _daemon_answers(self) -> bool:
        """Whether a hand-off may be saved. It may pass the cap, but not while a save is overdue."""
        return self.age <= self._timeout or self._pins.count < self._pins.cap
