"""Follows each load from its start until its request runs."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from kvd.connectors.vllm.messages import Copy, Load, Plan
from kvd.connectors.vllm.scheduler import block_tables
from kvd.connectors.vllm.scheduler.pins import Pins
from kvd.connectors.vllm.scheduler.request_state import Tracked


@dataclass
class _Parked:
    """A request that holds pages, and has yet to run."""

    brings: list[bytes]  # the whole keys that it adds to the engine's own cache
    followers: dict[Tracked, int]  # with the tokens that the engine had for each


class Loads:
    def __init__(self, plan: Plan, pins: Pins, counts: Counter) -> None:
        self._plan, self._pins, self._counts = plan, pins, counts
        self._size = plan.model.block_tokens
        self.open: dict[str, tuple[Tracked, float]] = {}  # copies in flight, and when each began
        self.parked: dict[Tracked, _Parked] = {}
        self.voided: set[Tracked] = set()  # by a reset, and not yet admitted again
        self._bringers: dict[bytes, _Parked] = {}

    @property
    def age(self) -> float:
        """Of the oldest copy in flight."""
        return next((time.monotonic() - began for _, began in self.open.values()), 0.0)

    def follow(self, tracked: Tracked, key: bytes) -> bool:
        """Whether to wait for another request's load of `key`, which the engine will then share."""
        bringer = self._bringers.get(key)
        # A window or a state may be of no use to a request that branches off before the load's end.
        if bringer is None or tracked.followed_at == tracked.local:
            return False
        bringer.followers[tracked] = tracked.local
        return True

    def start(self, tracked: Tracked, external: int) -> Load:
        self._counts["hits"] += 1
        self.open[tracked.request.request_id] = tracked, time.monotonic()
        keys = list(tracked.lookup.order.keys) if tracked.lookup else []
        brings = keys[tracked.local // self._size : tracked.hit // self._size]
        parked = self.parked[tracked] = _Parked([k for k in brings if k not in self._bringers], {})
        self._bringers.update(dict.fromkeys(parked.brings, parked))
        # The scheduler may take less than it was offered, and no key ends there.
        is_whole = keys and tracked.local + external == tracked.hit
        filled = tracked.blocks.blocks[0][tracked.local // self._plan.tables[0].span :]
        return Load(self._copies(tracked, keys) if is_whole else [], [b.block_id for b in filled])

    def end(self, request_id: str, failed: bool) -> Tracked:
        tracked, _ = self.open.pop(request_id)
        self._pins.release(request_id)
        # Older releases report no failure, and wind the request back instead.
        if failed or tracked.request.num_computed_tokens < tracked.hit:
            tracked.may_load, tracked.saved = False, 0
            self._counts["failed_loads"] += 1
            self._unpark(tracked)
        else:
            self._counts["loads"] += 1
            self._counts["loaded_tokens"] += tracked.hit - tracked.local
            if tracked.request.is_finished():
                self._unpark(tracked)
        return tracked

    def admit(self, tracked: Tracked) -> None:
        """The request runs, so what it has loaded is in the engine's own cache."""
        self.voided.discard(tracked)
        if parked := self._unpark(tracked):
            for follower, local in parked.followers.items():
                follower.followed_at = local

    def finish(self, tracked: Tracked) -> None:
        self.voided.discard(tracked)
        if tracked.request.request_id not in self.open:
            self._unpark(tracked)

    def void(self, manager: Any) -> None:
        """Take back the parked requests' pages, as vLLM does after a failed load. They compute."""
        for tracked in list(self.parked):
            request = tracked.request
            if request.request_id in self.open:
                rows = manager.get_block_ids(request.request_id)
                self._pins.hold(request.request_id, (block for row in rows for block in row))
            request.num_computed_tokens = 0
            manager.free(request)
            # vLLM still reserves its pages, and would count them twice for a second load.
            tracked.may_load, tracked.saved = False, 0
            self._unpark(tracked)
            if not request.is_finished():
                self.voided.add(tracked)

    def _unpark(self, tracked: Tracked) -> _Parked | None:
        parked = self.parked.pop(tracked, None)
        for key in parked.brings if parked else ():
            del self._bringers[key]
        return parked

    def _copies(self, tracked: Tracked, keys: list[bytes]) -> list[Copy]:
        keys = keys[: block_tables.ceil_div(tracked.hit, self._size)]
        copies = block_tables.loads(
            self._plan, tracked.blocks.blocks, keys, tracked.local, tracked.hit
        )
        wanted = sum(copy.blocks.count(block_tables.SPARE) for copy in copies)
        spares = self._pins.borrow(tracked.request.request_id, wanted)
        if spares is None:
            return []
        for copy in copies:
            copy.blocks[:] = [spares.pop() if b == block_tables.SPARE else b for b in copy.blocks]
        return copies
