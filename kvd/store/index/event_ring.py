"""Appends to the ring of events, which `kvd.store.events` reads. The oldest are overwritten."""

import numpy as np

from kvd.store.index.tables import Tables
from kvd.system.native import compiled

STORED, EVICTED, REMOVED, CLEARED = range(4)


@compiled
def append(t: Tables, block: int, kind: int) -> None:
    """Record an event, if anyone listens and the block still has its name."""
    state = t.state[0]
    if state.listeners and t.names[block].space:
        describe(t, block, kind, t.events[state.events % len(t.events)])
        state.events += 1


@compiled
def describe(t: Tables, block: int, kind: int, event: np.record) -> None:
    """Fill in one event."""
    name = t.names[block]
    for word in range(4):
        event.key[word] = name.key[word]
    event.key[4] = name.key_size
    event.space, event.row, event.kind = name.space, block, kind
