"""Tells which of an index's blocks some removals name, however many removals there are."""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from kvd.fetch.removal import Removal
from kvd.geometry.model import Space


class Removed:
    """Follows a list of removals, which may grow. A wrong match of `hashes` costs only a hit."""

    def __init__(
        self, removals: Sequence[Removal], hashes: Callable[[Space, np.ndarray], np.ndarray]
    ) -> None:
        self._removals, self._hashes = removals, hashes
        self._seen: set[Removal] = set()
        self._cleared: set[tuple[str | None, str | None]] = set()  # a model's name and a tenant
        self._keys: dict[Space, np.ndarray] = {}  # hashes, in order

    def among(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """For each packed key, whether its block is removed."""
        if not self._seen.issuperset(self._removals):
            self._take([removal for removal in self._removals if removal not in self._seen])
        is_cleared = not self._cleared.isdisjoint(
            product((None, space.model_name), (None, space.tenant))
        )
        if is_cleared or not len(removed := self._keys.get(space, keys[:0])):
            return np.full(len(keys), is_cleared)
        hashes = self._hashes(space, keys)
        return removed.take(removed.searchsorted(hashes), mode="clip") == hashes

    def _take(self, removals: list[Removal]) -> None:
        self._seen.update(removals)
        new: dict[Space, list[np.ndarray]] = {}
        for removal in removals:
            if removal.spaces is None or removal.keys is None:
                self._cleared.add((removal.model_name, removal.tenant))
            else:
                for space in removal.spaces:
                    new.setdefault(space, []).append(self._hashes(space, removal.keys))
        for space, parts in new.items():
            known = self._keys.get(space, np.zeros(0, np.int64))
            self._keys[space] = np.sort(np.concatenate([known, *parts]))
