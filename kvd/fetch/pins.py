"""The holds of one pull or offer."""

import asyncio
from collections.abc import Callable

import numpy as np

from kvd.geometry.model import Space
from kvd.store import Hold, Store
from kvd.system import turns

_GROUPS_STEP = 8  # of a model's, whose blocks a pull looks at in one step


class Pins:
    """Holds that end together. Many blocks are let go in steps, which nobody waits for."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.holds: list[Hold] = []

    def hold(self, space: Space, rows: np.ndarray) -> Hold:
        self.holds.append(hold := self._store.hold(space, rows))
        return hold

    async def hold_found(
        self,
        space: Space,
        keys: np.ndarray,
        only: Callable[[np.ndarray], np.ndarray] = lambda rows: rows,
    ) -> Hold:
        """Pin those of the blocks that are there, and whose rows `only` does not make 0."""
        hold = self.hold(space, np.zeros(len(keys), np.int64))
        for span in turns.spans(0, len(keys)):
            if span.start or not len(self.holds) % _GROUPS_STEP:
                await asyncio.sleep(0)
            hold.pin(span.start, only(self._store.find(space, keys[span])))
        return hold

    def take_over(self, other: "Pins") -> None:
        self.holds += other.holds
        other.holds = []

    def release(self) -> None:
        holds, self.holds = self.holds, []
        steps = (step for hold in reversed(holds) for step in hold.releasing())
        turns.to_the_end(steps, turns.is_long(len(hold.rows) for hold in holds))

    def __enter__(self) -> "Pins":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
