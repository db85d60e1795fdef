"""Follows each hand-off: the ticket that decode brings, and the promise that prefill makes.

A promise is a lease on blocks that are yet to be saved. Its ticket is prefill's answer.
"""

import time
from collections import Counter
from typing import Any

from kvd.connectors.vllm import handoff_params
from kvd.connectors.vllm.handoff_params import Handoff
from kvd.connectors.vllm.keys.keys import Keys
from kvd.connectors.vllm.messages import Plan, Rule
from kvd.connectors.vllm.scheduler.fanout import Fanout
from kvd.connectors.vllm.scheduler.handoff_role import HandoffRole
from kvd.connectors.vllm.scheduler.request_state import RequestState
from kvd.geometry.key_chain import KeyChain

# The answer to a request that ends in one of these ways carries no ticket.
UNANSWERED = {"FINISHED_ABORTED", "FINISHED_ERROR", "FINISHED_IGNORED"}


class Handoffs:
    """Keeps each request's `HandoffState`. `alone` says that the engine has no other connector."""

    def __init__(
        self,
        config: Any,
        kv_cache_config: Any,
        plan: Plan,
        keys: Keys,
        fanout: Fanout,
        alone: bool,
        counts: Counter[str],
    ) -> None:
        self._kv_cache_config, self._keys, self._fanout = kv_cache_config, keys, fanout
        self._stops_short = plan.has_state or plan.follows(Rule.HANDOFF)
        self._model = f"{plan.model.name}/{plan.model.block_tokens}"
        self.role = HandoffRole(config.kv_transfer_config.kv_role, alone, self._model, counts)

    def add(self, state: RequestState, chain: KeyChain | None) -> None:
        """Notes what a new request brings or asks for, and ends a ticket that it cannot use."""
        request, handoff, role = state.request, state.handoff, self.role
        tokens = max(request.num_prompt_tokens - max(self._keys.lookahead, 1), 0)
        # vLLM tells of a request that it has refused by adding one of one token, and aborting it.
        received = role.takes(request, self._keys) if tokens else None
        gives = tokens and role.gives(request)
        role.check_giving(request)
        if (received or gives) and not (chain and state.load.allowed):
            role.miss(request, "it bypasses kvd, or must compute its whole prompt")
            received, gives = None, False
        if received:
            handoff.received, handoff.tokens = received, tokens
        else:
            self._fanout.end_tickets(handoff_params.tickets(request))
            if role.defers and handoff_params.wants_remote_prefill(request):
                state.load.allowed = False
        if chain and gives:
            handoff.tokens, handoff.promised_keys = tokens, chain.keys(tokens)
            if self._stops_short:
                _stop_short(request, tokens, self._kv_cache_config, self._keys.lookahead)

    def promise(self, state: RequestState) -> None:
        """Asks every node for a ticket, if the request is to be handed off and has none."""
        handoff = state.handoff
        if handoff.promised_keys and not handoff.promise:
            handoff.began = time.time()
            handoff.promise = self._fanout.ask("promise", handoff.promised_keys)

    def is_awaited(self, state: RequestState) -> bool:
        """Whether decode counts on the request's blocks. It finds a producer's without a ticket."""
        return bool(state.handoff.promise) or self.role.produces

    def finish(self, state: RequestState) -> dict[str, Any] | None:
        """Decode's parameters, with a ticket if the saves of all the promised blocks have begun."""
        request, handoff, offered = state.request, state.handoff, None
        answered, promise = request.status.name not in UNANSWERED, handoff.promise
        if answered and promise and promise.tickets and not handoff.promised_keys:
            epoch, weights = self._keys.epoch, self._keys.weights
            offered = Handoff(promise.tickets, self._model, epoch, handoff.began, weights)
        else:
            self.withdraw(state)
        gives = self.role.gives(request)
        if gives and answered and handoff.tokens and not offered:
            why = "the daemon is absent, stalled or full, or the cache was reset meanwhile"
            self.role.miss(request, why if self._keys.may_save(request) else "it bypasses kvd")
        self.settle(state)
        return handoff_params.params_for_decode(offered) if gives else None

    def reset(self, state: RequestState, chain: KeyChain | None) -> None:
        """Gives up a hand-off under the old keys. One that is all to come moves to `chain`."""
        request, handoff = state.request, state.handoff
        self.withdraw(state)
        if handoff.received:
            self.role.miss(request, "this engine's cache was reset while it waited")
        handoff.received, handoff.promised_keys = None, []
        is_to_come = not request.num_computed_tokens and state.load.allowed
        if chain and is_to_come and self.role.gives(request):
            handoff.promised_keys = chain.keys(handoff.tokens)

    def withdraw(self, state: RequestState) -> None:
        """Ends the request's promise, if it has one."""
        if state.handoff.promise:
            self._fanout.release(state.handoff.promise)
            state.handoff.promise = None

    def settle(self, state: RequestState) -> None:
        """Leaves the promise to its reader, once the request and all its saves have ended."""
        if state.handoff.promise and state.request.is_finished() and not state.save.in_flight:
            self._fanout.settle(state.handoff.promise)
            state.handoff.promise = None


def _stop_short(request: Any, tokens: int, config: Any, lookahead: int) -> None:
    """Makes prefill compute only the first `tokens` of its prompt, and then end.

    Decode must compute the prompt's last token to sample from it, and a recurrent state or a ring
    cannot be wound back. The token that prefill samples is then meaningless, and proxies drop it.
    """
    for ids in request.prompt_token_ids, request._all_token_ids:
        del ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request.truncate_block_hashes(config.hash_block_size, lookahead)
