"""Chooses which block goes when room is needed: the least recently used.

The rest of the store knows `new_policy`, `admit`, `use`, `victim` and `forget`, and nothing else.
"""

from typing import NamedTuple

import numpy as np

from kvd.native import compiled, i64
from kvd.store.tables import Tables

# What a request did with a chain of blocks.
LOOKUP, LEASE, PUT, GET, PULL, HANDOFF = range(6)

_LINK = np.dtype([("older", "u4"), ("newer", "u4")])


class Policy(NamedTuple):
    links: np.ndarray  # _LINK [block]: a ring through row 0


def new_policy(rows: int) -> Policy:
    return Policy(np.zeros(rows, _LINK))


@compiled
def admit(t: Tables, policy: Policy, block: int) -> None:
    """A block has got a row."""
    links = policy.links
    newest = links[0].older
    links[block].older, links[block].newer = newest, 0
    links[newest].newer = links[0].older = block


@compiled
def forget(t: Tables, policy: Policy, block: int, evicted: bool) -> None:
    """A block is about to lose its row."""
    link = policy.links[block]
    policy.links[link.older].newer, policy.links[link.newer].older = link.newer, link.older


@compiled
def use(t: Tables, policy: Policy, rows: np.ndarray, kind: int) -> None:
    """A request touched these blocks, in this order. A 0 is a block that is not there."""
    # Backwards, so that a prefix loses its tail first.
    for i in range(len(rows) - 1, -1, -1):
        if rows[i]:
            forget(t, policy, rows[i], False)
            admit(t, policy, rows[i])


@compiled
def victim(t: Tables, policy: Policy) -> int:
    """The unpinned block that should go next, or 0."""
    first_pinned = i64(0)
    while True:
        block = i64(policy.links[0].newer)
        if block == first_pinned or not block:
            return 0
        if not t.blocks[block].pins:
            return block
        first_pinned = first_pinned or block
        forget(t, policy, block, False)
        admit(t, policy, block)
