"""Tells from which tier each block of a pull came."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvd.fetch.availability import Availability
from kvd.geometry.model import Space
from kvd.protocol.hits import DISK, PEER, POOL


class Before(NamedTuple):
    """What this node had as a fetch began."""

    found: Mapping[Space, Availability]
    has_peers: bool  # without, only a put can have brought the rest


def tiers_of(fetches: Sequence[Before | None], count: int) -> bytes:
    """A byte for each of the first `count` keys: the farthest tier that any group needed."""
    tiers = np.zeros(count, np.uint8)
    for found, has_peers in filter(None, fetches):
        for space, had in found.items():
            needed = slice(space.needed(count).start, count)
            near = np.where(had.lacking[needed], DISK, POOL)
            own = np.where(had.whole[needed], near, PEER if has_peers else POOL).astype(np.uint8)
            # A window or a state stands for all the tokens before it.
            np.maximum(tiers, own if len(own) == count else own.max(), out=tiers)
    return tiers.tobytes() if tiers.any() else b""
