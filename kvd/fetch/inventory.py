"""What the pool, or a source, has of a list of blocks."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import Shape, is_whole
from kvd.geometry.shard import Want
from kvd.store import Store
from kvd.system.turns import STEP


class Holding(NamedTuple):
    """What there is of one block."""

    shape: Shape = ()
    growing: bool = False  # a pending lease expects more of the block


class Inventory(NamedTuple):
    """A holding for each key. Most look alike, so a key has only its place among `holdings`."""

    holdings: list[Holding]
    kinds: np.ndarray  # uint32 [key]

    @property
    def growing(self) -> np.ndarray:
        """For each key, whether more of its block is to come."""
        return np.array([holding.growing for holding in self.holdings], np.bool_)[self.kinds]

    @property
    def begun(self) -> np.ndarray:
        """For each key, whether there is a piece of its block."""
        return np.array([bool(holding.shape) for holding in self.holdings], np.bool_)[self.kinds]

    def without(self, positions: Sequence[int] | np.ndarray) -> "Inventory":
        """The same, with nothing for the keys at these positions."""
        kinds = self.kinds.copy()
        kinds[np.asarray(positions)] = len(self.holdings)
        return Inventory([*self.holdings, Holding()], kinds)


Inventories = dict[Space, Inventory]


async def take_inventory(
    store: Store, space: Space, rows: np.ndarray, expected: tuple[Want, ...] = ()
) -> Inventory:
    """What the pool has in these held rows. Blocks that lack something `expected` are growing."""
    numbers = {Holding(): 0}
    kinds = np.zeros(len(rows), np.uint32)
    for start in range(0, len(rows), STEP):
        if start:
            await asyncio.sleep(0)
        for run in store.survey(rows[start : start + STEP]):
            holding = Holding(
                run.shape, bool(expected) and not is_whole(space, run.shape, expected)
            )
            kinds[start + run.start : start + run.stop] = numbers.setdefault(holding, len(numbers))
    kinds[store.removed(rows)] = 0
    return Inventory(list(numbers), kinds)


async def inventory_in_steps(
    look: Callable[[Space, np.ndarray], Inventory], space: Space, keys: np.ndarray
) -> Inventory:
    """What `look` finds of these keys. Each block is as its own step found it."""
    if len(keys) <= STEP:
        return look(space, keys)
    numbers: dict[Holding, int] = {}
    kinds = np.zeros(len(keys), np.uint32)
    for start in range(0, len(keys), STEP):
        part = look(space, keys[start : start + STEP])
        own = [numbers.setdefault(holding, len(numbers)) for holding in part.holdings]
        kinds[start : start + STEP] = np.array(own)[part.kinds]
        await asyncio.sleep(0)
    return Inventory(list(numbers), kinds)


async def common_runs(
    inventories: Sequence[Inventory],
) -> AsyncIterator[tuple[slice, list[Holding]]]:
    """Runs of keys over which no inventory changes, with what each has there."""
    differs = reduce(np.logical_or, (kinds[1:] != kinds[:-1] for _, kinds in inventories))
    changes = np.flatnonzero(differs) + 1
    start = 0
    for number, stop in enumerate([*changes.tolist(), len(inventories[0].kinds)]):
        if number % 16 == 15:
            await asyncio.sleep(0)
        if stop:
            yield slice(start, stop), [i.holdings[i.kinds[start]] for i in inventories]
        start = stop
