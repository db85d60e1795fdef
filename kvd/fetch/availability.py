"""What the pool and some sources have together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvd.fetch.inventory import Inventory, common_runs
from kvd.fetch.selection import fetches_for
from kvd.geometry.model import Space
from kvd.geometry.piece import length_of
from kvd.geometry.shard import Want
from kvd.system import turns


class Availability(NamedTuple):
    """What is to be had, for each key of one space."""

    whole: np.ndarray
    growing: np.ndarray
    lacking: np.ndarray  # whole, but not in the pool
    length: np.ndarray  # 0 if there is no piece of it


async def availability_of(
    space: Space, wants: tuple[Want, ...], local: Inventory, offered: Sequence[Inventory]
) -> Availability:
    whole, growing, lacking = np.zeros((3, len(local.kinds)), np.bool_)
    length = np.zeros(len(local.kinds), np.int32)
    if turns.is_long([len(length)]):
        await turns.stand_back()
    async for keys, holdings in common_runs([local, *offered]):
        here, *there = (holding.shape for holding in holdings)
        fetches = fetches_for(space, wants, here, tuple(there))
        whole[keys] = fetches is not None
        growing[keys] = any(holding.growing for holding in holdings)
        lacking[keys] = bool(fetches)
        length[keys] = max(length_of(holding.shape) for holding in holdings)
    return Availability(whole, growing, lacking, length)
