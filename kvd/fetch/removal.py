"""Blocks that are being removed, which no pull in flight may bring back."""

from dataclasses import dataclass

import numpy as np

from kvd.geometry.model import Space


@dataclass(eq=False, frozen=True)
class Removal:
    """The blocks of a model's name, or of all; and of those, only some spaces' `keys` if given."""

    model_name: str | None = None
    spaces: frozenset[Space] | None = None
    keys: np.ndarray | None = None

    def among(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """The positions of those of a space's packed keys that it removes."""
        if self.model_name not in (None, space.model_name):
            return np.arange(0)
        if self.spaces is not None and space not in self.spaces:
            return np.arange(0)
        if self.keys is None:
            return np.arange(len(keys))
        return np.flatnonzero(np.isin(keys.view("V40").ravel(), self.keys.view("V40").ravel()))
