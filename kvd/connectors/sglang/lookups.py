"""Asks each node's daemon how much of a prompt it has. One rank does so for its node."""

import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial

from kvd.connectors.common.leases import LeaseAnswer, LeaseCall, Leases
from kvd.connectors.sglang.agreement import Agreement


class Lookups:
    """Leases on all of the engine's nodes. `leases` is None on a rank that does not lead one."""

    def __init__(self, leases: Leases | None, agreement: Agreement) -> None:
        self._leases, self._agreement = leases, agreement
        self._numbers = itertools.count()
        self._answers: dict[int, LeaseAnswer | None] = {}

    def __len__(self) -> int:
        """The number of leases that are held or asked for."""
        return len(self._answers)

    def start(
        self, keys: Sequence[bytes], patient_until: float, then: Callable[[int, bool], None]
    ) -> int:
        """Returns the lease's number.

        `then` gets the least number of blocks that any node has, and whether that node's disk has
        more that is worth a wait for room. After `patient_until`, nothing is.
        """
        number = next(self._numbers)
        self._answers[number] = None if self._leases else LeaseAnswer(number, len(keys))
        if self._leases:
            self._leases.submit(LeaseCall("lookup", number, keys))
        vote = partial(self._vote, number, patient_until)
        self._agreement.ask(vote, lambda least: then(max(least - 1, 0) // 2, bool(least % 2)))
        return number

    def answer(self, number: int) -> LeaseAnswer | None:
        """This rank's own, so it must decide nothing."""
        return self._answers[number]

    def release(self, number: int) -> None:
        del self._answers[number]
        if self._leases:
            self._leases.submit(LeaseCall("release", number))

    def step(self) -> None:
        for answer in self._leases.answers() if self._leases else ():
            if answer.number in self._answers:
                self._answers[answer.number] = answer

    def is_stalled(self) -> bool:
        """Whether this rank knows its daemon to be silent. Ranks differ, so it is only a vote."""
        if not self._leases:
            return False
        self._leases.probe()
        return self._leases.stalled

    def close(self) -> None:
        if self._leases:
            self._leases.close()

    def _vote(self, number: int, patient_until: float) -> int | None:
        """Odd if crowded, and 0 for a plain miss, which needs no other rank's word."""
        if number not in self._answers:
            return 0
        if not (answer := self._answers[number]):
            return None
        blocks = answer.blocks or 0
        if answer.crowded and time.monotonic() < patient_until:
            return 2 * blocks + 1
        return blocks and 2 * blocks + 2
