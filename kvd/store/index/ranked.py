"""The loops of a `Ranking`: the pool's hash table and eviction policy, over narrower rows."""

from typing import Any, NamedTuple

import numpy as np

from kvd.store import eviction
from kvd.store.eviction import Policy
from kvd.store.index import hash_table
from kvd.system.native import compiled, i64

_UNSEEN, _ON_PATH, _ROOTED = range(3)


class RankedTables(NamedTuple):
    """What the hash table and the policy read of `Tables`. `names` and `blocks` are one array."""

    marks: np.ndarray
    names: np.ndarray
    state: np.ndarray
    accounts: np.ndarray
    blocks: np.ndarray
    buckets: np.ndarray


@compiled
def admit(
    t: Any, policy: Policy, spaces: np.ndarray, keys: np.ndarray, pins: int, rows: np.ndarray
) -> None:
    """Find or make a row for each key that is not empty. New rows get `pins`."""
    for i in range(len(keys)):
        if keys[i, 4]:
            block = hash_table.find(t, spaces[i], keys[i])
            if not block:
                block = hash_table.create(t, spaces[i], keys[i])
                if block:
                    t.blocks[block].pins = pins
                    eviction.admit(t, policy, block)
            rows[i] = block


@compiled
def leading(t: Any, space: int, keys: np.ndarray) -> int:
    """How many leading keys have a row."""
    for i in range(len(keys)):
        if not hash_table.find(t, space, keys[i]):
            return i
    return len(keys)


@compiled
def drop(t: Any, policy: Policy, rows: np.ndarray, evicted: bool) -> None:
    for i in range(len(rows) - 1, -1, -1):
        _drop(t, policy, rows[i], evicted)


@compiled
def evict(
    t: Any,
    policy: Policy,
    claimant: int,
    wanted: int,
    sizes: np.ndarray,
    amount: int,
    rows: np.ndarray,
    former: np.ndarray,
) -> tuple[int, bool]:
    """Drop victims for an account that wants more, until their `sizes[shape]` reach `amount`.

    Returns how many, and whether any had children. The claimant's own never has.
    """
    count, orphaned = 0, False
    while amount > 0 and count < len(rows):
        block = eviction.victim_for(t, policy, claimant, wanted)
        number, has_children = t.blocks[block].account, policy.rows[block].children > 0
        if not block or (has_children and number == claimant):
            break
        rows[count], former[count] = block, t.names[block]
        amount -= sizes[t.names[block].shape]
        t.accounts[number].used -= sizes[t.names[block].shape]
        count, orphaned = count + 1, orphaned or has_children
        _drop(t, policy, block, i64(1) > 0)
    return count, orphaned


@compiled
def set_retained(t: Any, policy: Policy, rows: np.ndarray, retained: np.ndarray) -> None:
    for i in range(len(rows) - 1, -1, -1):
        row, wanted = t.blocks[rows[i]], i64(retained[i])
        if rows[i] and i64(row.retained) != wanted:
            t.accounts[row.account].retained += 2 * wanted - 1
            row.retained = wanted
            if not wanted:
                eviction.stop_sparing(t, policy, rows[i])


@compiled
def find_orphans(
    t: Any, policy: Policy, rows: np.ndarray, seen: np.ndarray, orphans: np.ndarray
) -> None:
    """Mark the rows that have lost an ancestor. `seen` spares walking a chain twice."""
    for i in range(len(rows)):
        block = rows[i]
        while block and seen[block] == _UNSEEN and not eviction.is_orphan(policy, block):
            seen[block] = _ON_PATH
            block = eviction.parent_of(policy, block)
        orphans[i] = block != 0 and seen[block] != _ROOTED  # a ring has no root either
        block = rows[i]
        while block and seen[block] == _ON_PATH:
            parent = eviction.parent_of(policy, block)
            seen[block] = _UNSEEN if orphans[i] else _ROOTED
            if orphans[i]:
                eviction.link(t, policy, block, i64(eviction.GONE))
            block = parent


@compiled
def _drop(t: Any, policy: Policy, block: int, evicted: bool) -> None:
    if t.names[block].space:
        eviction.forget(t, policy, block, evicted)
        t.accounts[t.blocks[block].account].retained -= i64(t.blocks[block].retained)
        hash_table.erase(t, block)
        t.names[block] = t.names[0]
        hash_table.recycle(t, block)
