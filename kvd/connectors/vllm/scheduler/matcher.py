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
        request, load, queue = state.request, state.load, self._lookups.queue
        if state.phase in ADMITTED:  # it was preempted, or its load failed
            self._lookups.start_over(state)
        elif state.phase is Phase.QUEUED:
            if not queue.may_jump and (
                state.handoff.promised_keys or self._lookups.loadable(state)
            ):
                return None
            self._lookups.start(state)
        load.local = load.hit = local
        if not self._lookups.is_answered(state):
            queue.pass_over(state)
            return None
        if not (query := state.lookup.query) or self._fanout.stalled:
            return 0
        hit = min(query.count * self._size, state.lookup.tokens)
        is_hit = local < hit < request.num_tokens
        keys, index = query.call.keys, local // self._size
        if (
            is_hit
            and not state.handoff.received
            and self._verifier.takes(request, keys, local, hit)
        ):
            return 0
        may_follow = self._engine_caches and index < len(keys)
        follows = may_follow and self._loads.follow(state, keys[index])
        if follows or (is_hit and not self._loads.may_start):
            if self.is_stuck():
                return 0
            queue.pass_over(state)
            return None
        load.hit = hit if is_hit else local
        return load.hit - local

    def is_stuck(self) -> bool:
        """Whether to give up waiting for copies. Their age alone tells of another node's stall."""
        if max(self._saves.age, self._loads.age, self._verifier.age) > self._patience:
            return True
        self._fanout.probe()
        return self._fanout.stalled
