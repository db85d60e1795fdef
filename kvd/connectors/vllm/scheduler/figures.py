"""Counts what became of each request's tokens, for the engine's metrics and the daemon's."""

from collections import Counter
from functools import partial
from typing import Any

from kvd.connectors.common.outcomes import loaded_by_tier, missed, outcomes
from kvd.connectors.common.reporter import Reporter
from kvd.connectors.vllm import compat
from kvd.connectors.vllm.keys.keys import Keys
from kvd.connectors.vllm.messages import Plan
from kvd.connectors.vllm.metrics import DAEMON_UP
from kvd.connectors.vllm.scheduler.fanout import Fanout
from kvd.connectors.vllm.scheduler.request_state import RequestState
from kvd.connectors.vllm.settings import Settings
from kvd.protocol.hits import HANDED_OFF, Tokens

_SOURCES = {"pool": "host", "disk": "disk", "peer": "p2p"}  # vLLM's names for the tiers


class Figures:
    """A request counts each time that it is given pages. `core` is vLLM's EngineCore."""

    def __init__(
        self, settings: Settings, plan: Plan, keys: Keys, fanout: Fanout, core: Any
    ) -> None:
        self._keys, self._fanout, self._core = keys, fanout, core
        self._size = plan.model.block_tokens
        self._reporter: Reporter | None = None
        if plan.scheduler_node in plan.nodes:
            wake = partial(compat.wake, core)
            self._reporter = Reporter(
                settings.socket, settings.timeout, plan.model, plan.description, wake
            )
        self._outbox: list[Tokens] = []
        self._stats: dict[str, int] = {}
        self._told_up: bool | None = None

    @property
    def busy(self) -> bool:
        """Whether the engine should step: only then does vLLM take figures."""
        has_news = self._outbox or self._is_up() != self._told_up
        return bool(has_news) and not self._core.is_sleeping()

    def computes(self, state: RequestState) -> None:
        """Counts a request that runs without a load."""
        request, load, query = state.request, state.load, state.lookup.query
        if load.has_failed:
            return
        may_load = self._keys.inputs(request).may_load and state.is_sound
        if query and may_load and (query.answered or self._fanout.stalled):
            return self._count(state)
        asked = (request.num_tokens - max(self._keys.lookahead, 1)) // self._size * self._size
        self._add(missed("bypassed", asked - load.local))

    def loaded(self, state: RequestState) -> None:
        """Counts a request whose load has ended. An aborted one was spared nothing."""
        if not state.request.is_finished():
            self._count(state)

    def sources(self, state: RequestState, tokens: int) -> dict[str, int]:
        """Where the `tokens` of a load that has just begun come from, in vLLM's words."""
        query, local = state.lookup.query, state.load.local
        answers = query.answers + query.earlier if query else []
        tiers = loaded_by_tier(answers, self._size, local, local + tokens)
        sources: Counter[str] = Counter()
        for (_, tier), count in tiers.items():
            sources[_SOURCES.get(tier, "host")] += count
        return sources

    def step(self) -> list[Tokens]:
        """The counts that a worker has to pass on. Call it in each step."""
        if (up := self._is_up()) is not None and up != self._told_up:
            self._told_up, self._stats[DAEMON_UP] = up, int(up)
        outbox, self._outbox = self._outbox, []
        return outbox

    def take(self) -> dict[str, int]:
        """What is new since the last call, by the names of `Stats`."""
        stats, self._stats = self._stats, {}
        return stats

    def close(self) -> None:
        if self._reporter:
            self._reporter.close()

    def _is_up(self) -> bool | None:
        return (self._reporter.up if self._reporter else True) and self._fanout.others_answer

    def _count(self, state: RequestState) -> None:
        load, lookup = state.load, state.lookup
        answers = lookup.query.answers if lookup.query and lookup.query.answered else []
        is_stalled = load.hit == load.local and self._fanout.stalled
        tokens = outcomes(
            [] if is_stalled else answers,
            self._size,
            local=load.local,
            hit=load.hit,
            asked=lookup.tokens,
            failed=load.has_failed,
            handoff=lookup.has_tickets,
            earlier=lookup.query.earlier if lookup.query else (),
        )
        self._add(tokens)

    def _add(self, tokens: Tokens) -> None:
        for outcome, count in tokens.items():
            name = "handoff_tokens" if outcome == HANDED_OFF else "{}_tokens:{}".format(*outcome)
            self._stats[name] = self._stats.get(name, 0) + count
        if self._reporter:
            self._reporter.add(tokens)
        elif tokens:
            self._outbox.append(tokens)
