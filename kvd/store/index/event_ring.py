"""Appends to the ring of events, which `kvd.store.events` reads. The oldest are overwritten.

These run for each block, so they take only what they need: passing all the tables costs more.
"""

import numpy as np

from kvd.system.native import compiled

STORED, EVICTED, REMOVED, CLEARED = range(4)


@compiled
def append(state: np.record, ring: np.ndarray, name: np.record, block: int, kind: int) -> None:
    """Record an event, if anyone listens and the block still has its name."""
    if state.listeners and name.space:
        describe(name, block, kind, ring[state.events % len(ring)])
        state.events += 1


@compiled
def describe(name: np.record, block: int, kind: int, event: np.record) -> None:
    """Fill in one event."""
    for word in range(4):
        event.key[word] = name.key[word]
    event.key[4] = name.key_size
    event.space, event.row, event.kind = name.space, block, kind
