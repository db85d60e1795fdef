"""Decides which requests are looked up next."""

from collections.abc import Iterator

from kvd.connectors.vllm.scheduler.request_state import RequestState

# A hit is leased while its request waits, so a long queue must not be looked up all at once.
LOOKUPS_AHEAD = 64


class LookupQueue:
    """Looks ahead in the engine's queue, so that an answer is in before the engine asks for it.

    Requests that bring a ticket stay outside: a ticket does not last, so they cannot wait, and
    they must not use up the others' places.
    """

    def __init__(self) -> None:
        self._ahead: set[RequestState] = set()  # looked up, and not yet admitted
        self._behind: dict[RequestState, None] = {}  # in their order of arrival
        self._passed_over = 0  # by the engine, in this step

    def arrive(self, state: RequestState) -> bool:
        """Whether it is among the first in the queue. If not, `due` will name it."""
        priority = state.request.priority
        if sum(other.request.priority <= priority for other in self._ahead) < LOOKUPS_AHEAD:
            return True
        self._behind[state] = None
        return False

    def take(self, state: RequestState) -> None:
        """Notes that it is being looked up."""
        self._behind.pop(state, None)
        if not state.handoff.received:
            self._ahead.add(state)

    def leave(self, state: RequestState) -> None:
        self._behind.pop(state, None)
        self._ahead.discard(state)

    def clear(self) -> None:
        self._ahead, self._behind, self._passed_over = set(), {}, 0

    def pass_over(self, state: RequestState) -> None:
        """Notes that the engine has asked for it, and was told to wait."""
        self._passed_over += state in self._ahead

    @property
    def may_jump(self) -> bool:
        """Whether the engine has a reason to ask out of order, such as a limit on adapters."""
        return self._passed_over < LOOKUPS_AHEAD

    def due(self) -> Iterator[RequestState]:
        """The requests that are next. Call it once in each step, and `take` each."""
        self._passed_over = 0
        while self._behind and len(self._ahead) < LOOKUPS_AHEAD:
            yield next(iter(self._behind))
