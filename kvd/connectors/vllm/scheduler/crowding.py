"""Lets a request wait for room in the pool, when its hit on disk was crowded out by other hits."""

import time

from kvd.connectors.vllm.scheduler.fanout import Fanout, Query
from kvd.connectors.vllm.scheduler.phases import Phase
from kvd.connectors.vllm.scheduler.request_state import RequestState

_PATIENCE = 10.0  # seconds, after which a request takes the part of its hit that it has


class Crowding:
    """Knows the engine's lookups. Each leases its hit until it is loaded, and then makes room."""

    def __init__(self, fanout: Fanout) -> None:
        self._fanout = fanout
        self._releases = 0
        self._asked_at: dict[RequestState, int] = {}  # by the count of releases
        self._waiting_since: dict[RequestState, float] = {}
        self._asking_again: RequestState | None = None

    def asked(self, state: RequestState) -> None:
        self._asked_at[state] = self._releases

    def released(self, state: RequestState, query: Query) -> None:
        self._releases += bool(query.count)
        self._asked_at.pop(state, None)
        self._waiting_since.pop(state, None)
        if state is self._asking_again:
            self._asking_again = None

    def holds_back(self, state: RequestState, query: Query) -> bool:
        """Whether an answered request should wait for more. It asks again when there is room."""
        if not _is_crowded(query):
            return False
        now = time.monotonic()
        if now - self._waiting_since.setdefault(state, now) > _PATIENCE:
            return False
        if self._asked_at[state] == self._releases:
            return any(_will_make_room(other) for other in self._asked_at if other is not state)
        # One at a time, or each would get a part of its hit.
        other = self._asking_again and self._asking_again.lookup.query
        if not other or other.answered:
            self._fanout.release(query)
            state.lookup.query = self._fanout.ask("lookup", list(query.call.keys))
            state.lookup.query.earlier = query.earlier + query.answers
            self._asking_again = state
            self.asked(state)
        return True


def _is_crowded(query: Query) -> bool:
    return any(answer.crowded for answer in query.answers)


def _will_make_room(state: RequestState) -> bool:
    if not (query := state.lookup.query):
        return False
    if state.phase is not Phase.LOOKUP or not query.answered:
        return True
    return query.count > 0 and not _is_crowded(query)
