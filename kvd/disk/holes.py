"""The free ranges of a file."""

import numpy as np


def joined(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The union of some ranges, in order and as few as can be."""
    if not len(starts):
        return starts, stops
    order = starts.argsort(kind="stable")
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    apart = starts[1:] > stops[:-1]
    return starts[np.append(True, apart)], stops[np.append(apart, True)]


class Holes:
    """The free numbers below `size`. It starts with none."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.free = 0
        self._starts = self._stops = np.zeros(0, np.int64)

    def add(self, starts: np.ndarray, stops: np.ndarray) -> None:
        starts, stops = np.append(self._starts, starts), np.append(self._stops, stops)
        stops = np.minimum(stops, self.size)
        self._starts, self._stops = joined(starts[starts < stops], stops[starts < stops])
        self.free = int((self._stops - self._starts).sum())

    def add_all_but(self, starts: np.ndarray, stops: np.ndarray) -> None:
        starts, stops = joined(starts, stops)
        self.add(np.append(0, stops), np.append(starts, self.size))

    def widest(self) -> range:
        if not self.free:
            return range(0)
        hole = (self._stops - self._starts).argmax()
        return range(self._starts[hole], self._stops[hole])

    def take(self, width: int, most: int) -> np.ndarray:
        """The starts of up to `most` ranges of one width, the lowest that are free."""
        fit = (self._stops - self._starts) // width
        holes = np.flatnonzero(fit)[:most]
        before = np.cumsum(fit[holes]) - fit[holes]
        counts = np.clip(most - before, 0, fit[holes])
        taken = np.repeat(self._starts[holes] - before * width, counts)
        taken += np.arange(len(taken)) * width
        self._starts[holes] += counts * width
        self.free -= len(taken) * width
        return taken
