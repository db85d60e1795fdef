"""Asks each node's daemon how much of a prompt it has. One rank does so for its node."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from kvd.connectors.common.leases import LeaseCall, Leases
from kvd.connectors.sglang.agreement import Agreement


class Lookups:
    """Leases on all of the engine's nodes. `leases` is None on a rank that does not lead one."""

    def __init__(self, leases: Leases | None, agreement: Agreement) -> None:
        self._leases, self._agreement = leases, agreement
        self._numbers = itertools.count()
        self._answers: dict[int, int | None] = {}

    def __len__(self) -> int:
        """The number of leases that are held or asked for."""
        return len(self._answers)

    def start(self, keys: Sequence[bytes], then: Callable[[int], None]) -> int:
        """Returns the lease's number. `then` gets the least number of blocks that any node has."""
        number = next(self._numbers)
        self._answers[number] = None if self._leases else len(keys)
        if self._leases:
            self._leases.submit(LeaseCall("lookup", number, keys))
        self._agreement.ask(partial(self._answers.get, number, 0), then)
        return number

    def release(self, number: int) -> None:
        del self._answers[number]
        if self._leases:
            self._leases.submit(LeaseCall("release", number))

    def step(self) -> None:
        for answer in self._leases.answers() if self._leases else ():
            if answer.number in self._answers:
                self._answers[answer.number] = answer.blocks or 0

    def is_stalled(self) -> bool:
        """Whether this rank knows its daemon to be silent. Ranks differ, so it is only a vote."""
        if not self._leases:
            return False
        self._leases.probe()
        return self._leases.stalled

    def close(self) -> None:
        if self._leases:
            self._leases.close()
