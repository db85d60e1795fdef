"""From slots to the batches of descriptors that NIXL writes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kvd.fetch.selection import travelling_bytes
from kvd.geometry.piece import Frame
from kvd.geometry.plan import merged, runs_between

# Completions are the only sign of progress, so a batch must land in time on a slow link too.
BATCH_BYTES = 4 << 20
_BATCH_RUNS = 512
_RUNS_AT_ONCE = 1 << 15


class SlotCopy(NamedTuple):
    """All that `target` holds of blocks of `length` tokens, from own slots to a reader's."""

    frame: Frame
    target: Frame
    length: int
    slots: np.ndarray  # int64 [key, 2]: the two addresses

    @property
    def size(self) -> int:
        """The bytes that travel."""
        return travelling_bytes(self.target, self.length) * len(self.slots)


def batches_of(copies: Iterable[SlotCopy], most: int = BATCH_BYTES) -> Iterator[np.ndarray]:
    """Rows of (own address, reader's address, bytes). Runs that touch on both sides are one."""
    for frame, target, length, slots in copies:
        template = runs_between(frame, target, length)
        step = max(_RUNS_AT_ONCE // len(template), 1)
        for start in range(0, len(slots), step):
            some = slots[start : start + step]
            runs = np.tile(template, (len(some), 1, 1))
            runs[..., :2] += some[:, None]
            yield from _split(merged(runs.reshape(-1, 3)), most)


def _split(runs: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Cut runs into batches of at most `most` bytes."""
    parts = -(-runs[:, 2] // most)
    runs = np.repeat(runs, parts, axis=0)
    offsets = (np.arange(len(runs)) - np.repeat(np.cumsum(parts) - parts, parts)) * most
    runs[:, :2] += offsets[:, None]
    runs[:, 2] = np.minimum(runs[:, 2] - offsets, most)
    ends, start = np.cumsum(runs[:, 2]), 0
    while start < len(runs):
        full = ends[start] - runs[start, 2] + most
        stop = min(int(ends.searchsorted(full, "right")), start + _BATCH_RUNS)
        yield runs[start:stop]
        start = stop
