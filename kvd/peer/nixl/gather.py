"""Joins short runs before they go over TCP, where each descriptor costs a system call and a reply.

A reader's new slots mostly lie side by side, so only the source's side is scattered.
"""

import ctypes
import mmap

import numpy as np

from kvd.geometry.plan import merged
from kvd.peer.nixl.descriptors import BATCH_BYTES

_BUFFERS = 8
SHORT_RUN = 128 << 10


class Gatherer:
    """A few buffers of one batch each. `memory` must be registered, and outlive the agent."""

    def __init__(self, pool_address: int, pool_size: int) -> None:
        self._base = pool_address
        self._pool = np.ctypeslib.as_array((ctypes.c_uint8 * pool_size).from_address(pool_address))
        # Aligned like the slots: on AMD, memcpy is four times slower a few bytes off.
        area = mmap.mmap(-1, _BUFFERS * BATCH_BYTES, mmap.MAP_PRIVATE)
        self.memory = np.frombuffer(area, np.uint8).reshape(_BUFFERS, -1)
        self._free = list(self.memory)

    def gather(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The batch to send in this one's place, and the buffer to give back when it has landed."""
        sizes = batch[:, 2]
        total = int(sizes.sum())
        if not self._free or total > SHORT_RUN * len(batch):
            return batch, None
        starts = self._free[-1].ctypes.data + np.cumsum(sizes) - sizes
        joined = merged(np.column_stack([starts, batch[:, 1], sizes]))
        if 2 * len(joined) > len(batch):
            return batch, None
        buffer = self._free.pop()
        runs = zip((batch[:, 0] - self._base).tolist(), sizes.tolist(), strict=True)
        np.concatenate([self._pool[at : at + size] for at, size in runs], out=buffer[:total])
        return joined, buffer

    def give_back(self, buffer: np.ndarray) -> None:
        self._free.append(buffer)
