"""Looks requests up, and holds each hit's lease until its load has ended."""

from kvd.connectors.vllm.keys.keys import Keys
from kvd.connectors.vllm.messages import Plan, Rule
from kvd.connectors.vllm.scheduler.crowding import Crowding
from kvd.connectors.vllm.scheduler.fanout import Fanout
from kvd.connectors.vllm.scheduler.handoffs import Handoffs
from kvd.connectors.vllm.scheduler.lookup_queue import LookupQueue
from kvd.connectors.vllm.scheduler.phases import Phase
from kvd.connectors.vllm.scheduler.request_state import Requests, RequestState


class Lookups:
    """Keeps each request's `LookupState`. Unless the engine `reuses`, only hand-offs are loaded."""

    def __init__(
        self,
        requests: Requests,
        keys: Keys,
        fanout: Fanout,
        handoffs: Handoffs,
        plan: Plan,
        reuses: bool,
    ) -> None:
        self._requests, self._keys, self._fanout, self._handoffs = requests, keys, fanout, handoffs
        self._plan, self._size, self._reuses = plan, plan.model.block_tokens, reuses
        self._crowding = Crowding(fanout)
        self.queue = LookupQueue()

    def enqueue(self, state: RequestState) -> None:
        """Queues a request that has new keys, and looks it up if few are ahead of it."""
        if state.phase is not Phase.QUEUED:
            self._requests.move(state, Phase.QUEUED)
        if state.handoff.received or self.queue.arrive(state):
            self.start(state)

    def start(self, state: RequestState) -> None:
        """Asks every node for the request's blocks, and for its promise if it needs one."""
        self._requests.move(state, Phase.LOOKUP)
        self.queue.take(state)
        self._handoffs.promise(state)
        if tokens := self.loadable(state):
            chain, tickets = state.chain, []
            if received := state.handoff.received:
                chain = self._keys.chain(state.request, received.epoch) or chain
                tickets = received.tickets
            state.lookup.query = self._fanout.ask("lookup", chain.keys(tokens), tickets)
            state.lookup.tokens, state.lookup.has_tickets = tokens, bool(tickets)
            self._crowding.asked(state)

    def start_over(self, state: RequestState) -> None:
        """Looks up a request that has lost its pages."""
        self.release(state)
        state.blocks, state.save.has_run, state.load.followed_at = None, False, None
        self.start(state)

    def loadable(self, state: RequestState) -> int:
        """The tokens that a lookup would ask for."""
        if not (state.load.allowed and state.is_sound):
            return 0
        if state.handoff.received:
            return state.handoff.tokens
        tokens = max(state.request.num_tokens - max(self._keys.lookahead, 1), 0)
        if self._plan.follows(Rule.PROMPT):
            tokens = min(tokens, state.request.num_prompt_tokens)
        return tokens // self._size * self._size if self._reuses else 0

    def is_answered(self, state: RequestState) -> bool:
        """Whether all that the request waits for is in. After a failed pull, it asks again."""
        self._fanout.collect()
        query, promise = state.lookup.query, state.handoff.promise
        if promise and not promise.answered:
            return False
        if query and query.call.tickets and query.answered and not query.count:
            # The ticket is spent or its source is gone, yet the blocks may be in a cache.
            why = (
                "its ticket could not be pulled. Check that prefill's daemon is up and has a peer "
                "port, and that both engines log the same groups at start"
            )
            self._handoffs.role.miss(state.request, why)
            self._fanout.release(query)
            keys, state.lookup.has_tickets = list(query.call.keys), False
            if self._plan.follows(Rule.HANDOFF):  # a short last key is of no use without those
                del keys[state.lookup.tokens // self._size :]
            query = state.lookup.query = self._fanout.ask("lookup", keys)
        if not query or state.load.local >= state.lookup.tokens:
            return True
        return query.answered and not self._crowding.holds_back(state, query)

    def release(self, state: RequestState) -> None:
        """Ends the lease on the request's hit, if it has one."""
        if state.lookup.query:
            self._crowding.released(state, state.lookup.query)
            self._fanout.release(state.lookup.query)
            state.lookup.query = None
