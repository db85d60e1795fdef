"""What leases count against their cap: each block once, as large as it is or is promised to be."""

import numpy as np

from kvd.store.index import blocks
from kvd.store.index.tables import Tables
from kvd.system.native import compiled, i64


@compiled
def cost(t: Tables, rows: np.ndarray, promise: int) -> int:
    """The granules that a lease on these rows would add. Only a 0, for no block, may repeat."""
    more = 0
    for block in rows:
        row = t.blocks[block]
        more += max(i64(row.size), i64(row.promised), promise) - blocks.charge(t, block)
    return more


@compiled
def add(t: Tables, rows: np.ndarray, leases: int, promise: int) -> None:
    """Give each block more leases, and a promise of so many granules unless that is 0."""
    for block in rows:
        if block:
            row, before = t.blocks[block], blocks.charge(t, block)
            row.leases += leases
            if promise > row.promised:
                row.promised, row.promises = promise, 0
            row.promises += promise > 0 and promise == row.promised
            t.accounts[row.account].leased += blocks.charge(t, block) - before


@compiled
def take_off(t: Tables, rows: np.ndarray, promise: int) -> None:
    """Undo one `add`. A block that loses its largest promise has none, until others are added."""
    for block in rows:
        if block:
            row, before = t.blocks[block], blocks.charge(t, block)
            row.leases -= 1
            row.promises -= promise > 0 and promise == row.promised
            if not row.promises:
                row.promised = 0
            t.accounts[row.account].leased += blocks.charge(t, block) - before
