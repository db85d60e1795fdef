"""Has the daemon fill a load's slots, and never gives it many at once.

A daemon that pauses in a copy may write to its slots when it wakes, so those are lost until then.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import kvd
from kvd.connectors.common.leases import PULL_LIMIT
from kvd.connectors.sglang.agreement import Agreement
from kvd.connectors.sglang.copies import Blocks, Copier, Copy
from kvd.connectors.sglang.lookups import Lookups
from kvd.connectors.sglang.quarantine import Quarantine, allocators
from kvd.connectors.sglang.slots import Slots

# One copy fills at most this share of the pool, and no load starts while others' copies do.
EXPOSED_SHARE = 1 / 8


class _Fill(NamedTuple):
    slots: Slots
    rounds: list[list[Blocks]]
    then: Callable[[bool], bool]
    deadline: float


class Fills:
    def __init__(
        self,
        tree: Any,
        model: kvd.Model,
        agreement: Agreement,
        lookups: Lookups,
        copier: Copier,
        quarantine: Quarantine,
    ) -> None:
        self._tree, self._agreement, self._lookups = tree, agreement, lookups
        self._copier, self._quarantine = copier, quarantine
        self._sizes = {table: allocator.size for table, allocator in allocators(tree).items()}
        self._most = max(int(EXPOSED_SHARE * self._sizes["full"]) // model.block_tokens, 1)
        self.in_flight: dict[Copy, _Fill] = {}

    def is_busy(self) -> bool:
        """Whether the daemon has all the slots that it may have."""
        copies = [fill.rounds[0] + fill.rounds[-1][1:] for fill in self.in_flight.values()]
        copies += [copy.blocks for copy in self._quarantine.copies if copy.is_load]
        shares = (max(len(b.slots) / self._sizes[b.table] for b in blocks) for blocks in copies)
        return sum(shares) >= EXPOSED_SHARE

    def start(self, slots: Slots, keys: list[bytes], then: Callable[[bool], bool]) -> None:
        """`then` is told whether it worked, and says whether it has taken over the slots."""
        rounds = slots.rounds(keys, self._most)
        self._copy(_Fill(slots, rounds, then, time.monotonic() + PULL_LIMIT), 0)

    def orphan(self) -> list[Copy]:
        """The tree and all slots are about to go. Returns the copies that go on without them."""
        copies = list(self.in_flight)
        self.in_flight.clear()
        return copies

    def _copy(self, fill: _Fill, number: int) -> None:
        copy = self._copier.start("get", fill.rounds[number])
        self.in_flight[copy] = fill
        vote = partial(self._vote, copy, fill.deadline)
        self._agreement.ask(vote, partial(self._finish, copy, number))

    def _vote(self, copy: Copy, deadline: float) -> int | None:
        # A node's leader speaks for its other ranks too, so it asks even if its own copy is done.
        if self._lookups.is_stalled():
            return False
        worked = copy.outcome()
        return False if worked is None and time.monotonic() > deadline else worked

    def _finish(self, copy: Copy, number: int, worked: int) -> None:
        if not (fill := self.in_flight.pop(copy, None)):
            return
        if worked and number + 1 < len(fill.rounds):
            self._copy(fill, number + 1)
        elif not fill.then(bool(worked)):
            self._tree.unlock(fill.slots.lock)
            # Another rank, or a daemon that wakes, may still write to this round's slots.
            self._quarantine.add(copy, [blocks for one in fill.rounds for blocks in one])
