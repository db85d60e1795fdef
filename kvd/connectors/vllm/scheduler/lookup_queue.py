"""Decides whose turn it is to be looked up."""

from collections.abc import Iterator

from kvd.connectors.vllm.scheduler.request_state import Tracked

# A hit is leased while its request waits, so a long queue must not be looked up all at once.
LOOKUPS_AHEAD = 64


class Turns:
    """Looks ahead in the engine's queue, so that an answer is in before the engine asks for it.

    Requests that bring a ticket stay outside: a ticket does not last, so they cannot wait, and
    they must not use up the others' turns.
    """

    def __init__(self) -> None:
        self._ahead: set[Tracked] = set()  # looked up, and not yet admitted
        self._behind: dict[Tracked, None] = {}  # in their order of arrival
        self._passed_over = 0  # by the engine, in this step

    def arrive(self, tracked: Tracked) -> bool:
        """Whether it is among the first in the queue. If not, `due` will name it."""
        priority = tracked.request.priority
        if sum(other.request.priority <= priority for other in self._ahead) < LOOKUPS_AHEAD:
            return True
        self._behind[tracked] = None
        return False

    def take(self, tracked: Tracked) -> None:
        self._behind.pop(tracked, None)
        if not tracked.received:
            self._ahead.add(tracked)

    def leave(self, tracked: Tracked) -> None:
        self._behind.pop(tracked, None)
        self._ahead.discard(tracked)

    def pass_over(self, tracked: Tracked) -> None:
        self._passed_over += tracked in self._ahead

    @property
    def may_jump(self) -> bool:
        """Whether the engine has its own reason to ask out of turn, such as a limit on adapters."""
        return self._passed_over < LOOKUPS_AHEAD

    def due(self) -> Iterator[Tracked]:
        """Those whose turn has come, once in each step. The caller must `take` each."""
        self._passed_over = 0
        while self._behind and len(self._ahead) < LOOKUPS_AHEAD:
            yield next(iter(self._behind))
