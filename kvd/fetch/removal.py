"""Blocks that are being removed, which no pull in flight may bring back."""

from dataclasses import dataclass

import numpy as np

from kvd.geometry.model import Space

_MOST_COMPARED = 1 << 15
# Makes one word of a packed key. Keys that collide cost a miss.
_FOLD = np.array([pow(0x9E3779B97F4A7C15, n, 1 << 64) for n in range(1, 6)], np.uint64)


@dataclass(eq=False, frozen=True)
class Removal:
    """The blocks that match each of its fields that is given."""

    model_name: str | None = None
    spaces: frozenset[Space] | None = None
    keys: np.ndarray | None = None
    tenant: str | None = None

    def covers(self, space: Space) -> bool:
        """Whether it removes any of a space's blocks."""
        return (
            self.model_name in (None, space.model_name)
            and self.tenant in (None, space.tenant)
            and (self.spaces is None or space in self.spaces)
        )

    def among(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """The positions of those of a space's packed keys that it removes.

        Among too many to compare in one turn of the event loop, it names all, which costs a miss.
        """
        if not self.covers(space):
            return np.arange(0)
        if self.keys is None or len(keys) + len(self.keys) > _MOST_COMPARED:
            return np.arange(len(keys))
        return np.flatnonzero(np.isin(keys @ _FOLD, self.keys @ _FOLD))
