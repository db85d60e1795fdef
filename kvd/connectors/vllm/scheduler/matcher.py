"""Decides how many tokens kvd offers to load for a request, or that the request has to wait."""

from kvd.connectors.common.leases import PULL_LIMIT
from kvd.connectors.vllm.scheduler.copies.loads import Loads
from kvd.connectors.vllm.scheduler.copies.saves import Saves
from kvd.connectors.vllm.scheduler.copies.verify import Verifier
from kvd.connectors.vllm.scheduler.fanout import Fanout
from kvd.connectors.vllm.scheduler.lookups import Lookups
from kvd.connectors.vllm.scheduler.phases import ADMITTED, Phase
from kvd.connectors.vllm.scheduler.request_state import RequestState
from kvd.connectors.vllm.settings import Settings


class Matcher:
    """Weighs a request's lookup against the copies in flight.

    If the `engine_caches`, a request may wait for another's load of its prefix, and share that.
    """

    def __init__(
        self,
        settings: Settings,
        block_tokens: int,
        engine_caches: bool,
        fanout: Fanout,
        lookups: Lookups,
        loads: Loads,
        saves: Saves,
        verifier: Verifier,
    ) -> None:
        self._patience = max(settings.timeout, PULL_LIMIT)
        self._size, self._engine_caches = block_tokens, engine_caches
        self._fanout, self._lookups = fanout, lookups
        self._loads, self._saves, self._verifier = loads, saves, verifier

    def match(self, state: RequestState, local: int) -> int | None:
        """The tokens to load after the engine's own `local`, or None if it is to ask again."""
        request, load, lookups = state.request, state.load, self._lookups
        self._loads.unpark(state)  # vLLM asks only for a request without pages
        if state.phase in ADMITTED:  # it was preempted, or its load failed
            lookups.start_over(state)
        elif state.phase is Phase.QUEUED:
            has_to_ask = state.handoff.promised_keys or lookups.loadable(state)
            if has_to_ask and not lookups.queue.may_jump:
                return None
            lookups.start(state)
        load.local = load.hit = local
        if not lookups.is_answered(state) or (self._loads.fill_the_engine and not self.is_stuck()):
            lookups.queue.pass_over(state)
            return None
        if not (query := state.lookup.query) or self._fanout.stalled:
            return 0
        hit = min(query.count * self._size, state.lookup.tokens)
        is_hit = local < hit < request.num_tokens
        keys, index = query.call.keys, local // self._size
        may_verify = is_hit and not state.handoff.received
        if may_verify and self._verifier.takes(request, keys, local, hit):
            return 0
        may_follow = self._engine_caches and index < len(keys)
        follows = may_follow and self._loads.follow(state, keys[index])
        # A voided request goes first, so it needs the free pages first.
        if follows or (is_hit and (self._loads.voided or self._loads.fill_the_engine)):
            if self.is_stuck():
                return 0
            lookups.queue.pass_over(state)
            return None
        load.hit = hit if is_hit else local
        return load.hit - local

    def is_stuck(self) -> bool:
        """Whether to give up waiting for copies. Their age alone tells of another node's stall."""
        if max(self._saves.age, self._loads.age, self._verifier.age) > self._patience:
            return True
        self._fanout.probe()
        return self._fanout.stalled
