"""Follows each load from its start until its request runs."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from kvd.connectors.vllm.messages import Copy, Load, Plan, Rule
from kvd.connectors.vllm.scheduler.copies import block_tables
from kvd.connectors.vllm.scheduler.copies.pins import Pins
from kvd.connectors.vllm.scheduler.phases import ADMITTED, Phase
from kvd.connectors.vllm.scheduler.request_state import Requests, RequestState


@dataclass
class _Parked:
    """A request that holds pages, and has yet to run."""

    brings: list[bytes]  # the whole keys that it adds to the engine's own cache
    followers: dict[RequestState, int]  # with the tokens that the engine had for each


class Loads:
    """The loads in flight, and the requests that hold pages for one.

    `config` is vLLM's SchedulerConfig.
    """

    def __init__(
        self, config: Any, plan: Plan, requests: Requests, pins: Pins, counts: Counter
    ) -> None:
        self._plan, self._requests, self._pins, self._counts = plan, requests, pins, counts
        self._most_admitted = _most_admitted(config)
        self._size = plan.model.block_tokens
        self.open: dict[
            str, tuple[RequestState, float]
        ] = {}  # copies in flight, and when each began
        self.parked: dict[RequestState, _Parked] = {}
        self.voided: set[RequestState] = set()  # by a reset, and not yet admitted again
        self._bringers: dict[bytes, _Parked] = {}

    @property
    def age(self) -> float:
        """The seconds for which the oldest load has been in flight."""
        return next((time.monotonic() - began for _, began in self.open.values()), 0.0)

    @property
    def fill_the_engine(self) -> bool:
        """Whether the room that vLLM sees for another request is a parked request's.

        vLLM counts only those that run. It would give a miss the place of an earlier hit, and start
        every load in its queue, for whose pages it later preempts running requests.
        """
        most = self._most_admitted
        return bool(self.parked) and most is not None and self._requests.count(*ADMITTED) >= most

    def follow(self, state: RequestState, key: bytes) -> bool:
        """Whether to wait for another request's load of `key`, which the engine will then share."""
        bringer = self._bringers.get(key)
        # A window or a state may be of no use to a request that branches off before the load's end.
        if bringer is None or state.load.followed_at == state.load.local:
            return False
        bringer.followers[state] = state.load.local
        return True

    def tables(self, state: RequestState) -> tuple[int, ...]:
        """The tables that a request's load fills. vLLM rebuilds the others."""
        tables = self._plan.tables.items()
        return tuple(n for n, table in tables if table.is_reused or _is_handoff(state))

    def start(self, state: RequestState, external: int) -> Load:
        """The copies that bring a request its `external` tokens."""
        self._requests.move(state, Phase.LOADING)
        self._counts["hits"] += 1
        self.open[state.request.request_id] = state, time.monotonic()
        keys = list(state.lookup.query.call.keys) if state.lookup.query else []
        brings = keys[state.load.local // self._size : state.load.hit // self._size]
        parked = self.parked[state] = _Parked([k for k in brings if k not in self._bringers], {})
        self._bringers.update(dict.fromkeys(parked.brings, parked))
        # The scheduler may take less than it was offered, and no key ends there.
        is_whole = keys and state.load.local + external == state.load.hit
        number, table = next(iter(self._plan.tables.items()))
        filled = state.blocks.blocks[number][state.load.local // table.span :]
        return Load(self._copies(state, keys) if is_whole else [], [b.block_id for b in filled])

    def end(self, request_id: str, failed: bool) -> RequestState:
        """Takes the outcome of a load that every rank has ended. Returns its request."""
        state, _ = self.open.pop(request_id)
        is_wanted = state.phase not in (Phase.DRAINING, Phase.DONE)
        self._requests.move(state, Phase.LOAD_ENDED if is_wanted else Phase.DONE)
        self._pins.release(request_id)
        # Older versions report no failure, and wind the request back instead.
        if failed or state.request.num_computed_tokens < state.load.hit:
            state.load.allowed, state.save.saved = False, 0
            state.load.has_failed = True
            self._counts["failed_loads"] += 1
            # It stays parked, since vLLM takes its pages back only when it next schedules it.
            if self.unpark(state):
                self.parked[state] = _Parked([], {})
        else:
            self._counts["loads"] += 1
            self._counts["loaded_tokens"] += state.load.hit - state.load.local
        if state.request.is_finished():
            self.unpark(state)
        return state

    def admit(self, state: RequestState) -> None:
        """Lets a request's followers go on: it runs, so its load is in the engine's own cache."""
        self.voided.discard(state)
        if parked := self.unpark(state):
            for follower, local in parked.followers.items():
                follower.load.followed_at = local

    def finish(self, state: RequestState) -> None:
        """Forgets a request that has ended, unless its load is still in flight."""
        self.voided.discard(state)
        if state.phase is Phase.DONE:
            self.unpark(state)

    def void(self, manager: Any) -> None:
        """Takes back the parked requests' pages, as vLLM does after a failed load. They compute."""
        for state in list(self.parked):
            request = state.request
            if state.phase in (Phase.LOADING, Phase.DRAINING):
                rows = manager.get_block_ids(request.request_id)
                self._pins.hold(request.request_id, enumerate(rows))
            request.num_computed_tokens = 0
            manager.free(request)
            # vLLM still reserves its pages, and would count them twice for a second load.
            state.load.allowed, state.save.saved = False, 0
            self.unpark(state)
            if not request.is_finished():
                self.voided.add(state)

    def unpark(self, state: RequestState) -> _Parked | None:
        """Notes that a request no longer holds pages for a load, if it did."""
        parked = self.parked.pop(state, None)
        for key in parked.brings if parked else ():
            del self._bringers[key]
        return parked

    def _copies(self, state: RequestState, keys: list[bytes]) -> list[Copy]:
        load, is_handoff = state.load, _is_handoff(state)
        # Only a hand-off brings the rings and windows with which a request resumes inside a key.
        if load.hit % self._size and not is_handoff and self._plan.follows(Rule.HANDOFF):
            return []
        keys = keys[: block_tables.ceil_div(load.hit, self._size)]
        copies = block_tables.loads(
            self._plan, state.blocks.blocks, keys, load.local, load.hit, is_handoff
        )
        for copy in copies:
            wanted = copy.blocks.count(block_tables.SPARE)
            spares = self._pins.borrow(state.request.request_id, copy.table, wanted)
            if spares is None:
                return []
            copy.blocks[:wanted] = spares
        return copies


def _is_handoff(state: RequestState) -> bool:
    """Whether a load is a whole hand-off, and so brings all tables. A part of one is a hit."""
    return state.lookup.has_tickets and state.load.hit == state.lookup.tokens


def _most_admitted(config: Any) -> int | None:
    """How many requests may run at once, or None if the user has a limit for loads instead."""
    if getattr(config, "max_num_inflight_kv_loads", None):
        return None
    return getattr(config, "max_num_active_seqs", None) or config.max_num_seqs
