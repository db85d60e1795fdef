"""Keeps in the pool's file how lately each block was used, for a restart with a smaller pool.

A block takes its parent's time, and its depth plus one. So by age and then depth, no block ranks
before its prefix. Time is counted in bytes written. Nothing but the choice of blocks rests on this.
"""

import numpy as np

from kvd.store import eviction
from kvd.store.eviction import Policy
from kvd.store.index.tables import Tables
from kvd.system.native import compiled, i64

_TICKS_PER_POOL = 1024
_MOST = 0xFFFF  # of a time, which wraps, and of a depth, which stays there


@compiled
def note(t: Tables, policy: Policy, header: np.ndarray, began: int, chain: np.ndarray) -> None:
    """Note a use of these blocks, in this order. `began` is the header's clock at the start."""
    names, allocated = t.names, 0
    for account in range(t.state[0].accounts):
        allocated += t.accounts[account].allocated
    now = began + allocated * _TICKS_PER_POOL // t.state[0].capacity & _MOST
    header[0].clock = now
    for block in chain:
        if block:
            name, parent = names[block], eviction.parent_of(policy, block)
            name.used = i64(names[parent].used) if parent else now
            name.depth = min(i64(names[parent].depth) + 1, _MOST) if parent else 0


def best_first(header: np.ndarray, names: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """These rows by their last use, then by their depth, and else as they are."""
    ages = (header["clock"][0] - names["used"][rows]).astype(np.uint32)
    return rows[np.argsort(ages << 16 | names["depth"][rows], kind="stable")]
