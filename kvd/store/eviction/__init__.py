"""Chooses which block goes when the pool is full: the chain's end that promises the fewest hits.

The rest of the store knows this module and `admission`, and none behind them.
"""

import itertools
import math
import time

import numpy as np

from kvd.geometry.model import Space
from kvd.store.eviction import expected, ghosts, hit_density, queues, shadows, uses
from kvd.store.eviction.classes import (
    EPOCHS_PER_POOL,
    LAST_BLOCK,
    MAX_USES,
    class_of,
    growth_of,
    trait_of,
)
from kvd.store.eviction.expected import MOST_KEYS
from kvd.store.eviction.expected import note as expect
from kvd.store.eviction.policy import (
    HORIZON,
    SECONDS_BINS,
    Policy,
    age_of,
    new_policy,
    open_account,
)
from kvd.store.eviction.uses import Use
from kvd.store.index import hash_table
from kvd.store.index.tables import Tables
from kvd.system.native import compiled, i64

__all__ = ["MOST_KEYS", "Policy", "Use", "expect", "new_policy", "open_account"]

UNKNOWN = -1  # a request's growth, where `expect` has not told it
GONE = -1  # in place of a parent that has been dropped
# A read after so many epochs moves the clock as a write does, so ages hardly depend on what hit.
_PAUSE = EPOCHS_PER_POOL // 8
_LARGE_POOL = 4096  # blocks
_MOST_WAIT = 1024  # the blocks that may be written between two parts of an unfinished one
_FILLED, _WHEN = range(2)  # in `finished`
_LEAST_PART = 64  # for its clock, an account has at least this part of the capacity


def prepare(policy: Policy, account: int, number: int, space: Space) -> None:
    """Get ready to admit blocks of this space, and to evict others for them."""
    policy.state["chained"][account, number] = not (space.group.window or space.group.state)
    policy.state["now"][account] = max(policy.state["now"][account], time.monotonic_ns())


def wait_for_disk(policy: Policy) -> None:
    """From now on the newest eighth of the pool goes last, whatever hits that costs."""
    policy.state["written_behind"][0] = 1


def unlearn(policy: Policy) -> None:
    """Forget what the traffic so far has shown."""
    for state in _opened(policy):
        state["reused"] = state["waited"] = state["leader"] = state["cost_of_care"] = 0
        state["new_hits"] = state["hits"] = state["variance"] = state["worth"] = 0


def evicted_ages(policy: Policy) -> tuple[list[tuple[str, int]], float]:
    """Seconds from a block's last touch to its eviction: cumulative buckets, and the sum."""
    bounds = [*(str(1 << i) for i in range(SECONDS_BINS - 1)), "+Inf"]
    counts = itertools.accumulate(_opened(policy)["evicted_ages"].sum(axis=0).tolist())
    return list(zip(bounds, counts, strict=True)), float(_opened(policy)["evicted_seconds"].sum())


def declined(policy: Policy) -> int:
    """How many blocks `admission` has declined."""
    return int(_opened(policy)["declined"].sum())


def _opened(policy: Policy) -> np.ndarray:
    return policy.state[: np.count_nonzero(policy.state["heads"])]


def parents(policy: Policy, chain: np.ndarray) -> np.ndarray:
    """The row of each block's parent, or 0."""
    rows = policy.rows
    found = rows["parent"][chain].astype(np.int64)
    return found * (rows["generation"][found] == rows["parent_generation"][chain])


def returned(policy: Policy, chain: np.ndarray) -> np.ndarray:
    """For each block, whether it has been asked for since it was written, or an eviction."""
    return (policy.rows["uses"][chain] > 1) | (policy.rows["step"][chain] > uses.OFFERED)


@compiled
def parent_of(policy: Policy, block: int) -> int:
    return queues.parent_of(policy.rows, block)


@compiled
def is_orphan(policy: Policy, block: int) -> bool:
    return queues.is_orphan(policy.rows, block)


@compiled
def link(t: Tables, policy: Policy, block: int, parent: int) -> None:
    """Give a block a parent that no request has shown, or GONE."""
    state = policy.state[t.blocks[block].account]
    if parent == GONE:
        queues.make_orphan(state, policy.rows, block)
    elif parent != block:
        queues.set_parent(state, policy.rows, block, parent)


@compiled
def link_all(t: Tables, policy: Policy, chain: np.ndarray, parents: np.ndarray) -> None:
    for i in range(len(chain)):
        if chain[i] and parents[i]:
            link(t, policy, chain[i], parents[i])


@compiled
def admit_recovered(t: Tables, policy: Policy) -> None:
    """`admit` every block that has a piece, to a new policy: it has no ghost and expects no key."""
    rows = policy.rows
    # Backwards: chains were stored upwards, and should lose their tails first.
    for block in range(i64(t.marks[0].blocks) - 1, 0, -1):
        if t.blocks[block].first:
            account = t.blocks[block].account = t.state[0].account_of[t.names[block].space]
            t.accounts[account].names += 1
            state = policy.state[account]
            ghosts.fault_in(state, policy.ghosts, block)
            rows[block].step = uses.ADMITTED
            _stamp(state, rows[block])
            state.admitted = state.now
            queues.add(state, rows, block)


@compiled
def admit(t: Tables, policy: Policy, block: int) -> None:
    """Start to track a new row. If it has no piece yet, it must be pinned, and later released."""
    account = t.blocks[block].account = t.state[0].account_of[t.names[block].space]
    t.accounts[account].names += 1
    state, rows = policy.state[account], policy.rows
    row = rows[block]
    ghosts.fault_in(state, policy.ghosts, block)
    count, trait, age = ghosts.find(state, policy.ghosts, hash_table.hash_of(t, block), True)
    if count:
        hit_density.count_reuse(state, class_of(count, trait), age)
        hit_density.leave_cohort(state, class_of(count, trait), age)
    growth, parent = expected.find(t, policy, block)
    # With no uses, the first request to touch it gives it a class.
    row.uses = min(count + 1, MAX_USES) if count or growth != UNKNOWN else 0
    row.trait, row.step = trait_of(age, growth) if count else max(growth, 0), uses.ADMITTED
    _stamp(state, row)
    state.admitted = state.now
    if queues.is_orphan(rows, parent):
        queues.make_orphan(state, rows, block)
    elif parent != block and state.chained[t.names[block].space]:
        queues.set_parent(state, rows, block, parent)
    if t.blocks[block].first:
        queues.add(state, rows, block)


@compiled
def use(t: Tables, policy: Policy, chain: np.ndarray, kind: int, growth: int, now: int) -> None:
    """Record a request's touch of these blocks, in order. A 0 is a block that is not there."""
    account = _account_of(t, chain)
    state, rows = policy.state[account], policy.rows
    state.now = max(state.now, now)
    if uses.is_question(kind):  # or a request's own reads would pass for a pause before its put
        _catch_up(t, policy, account)
    if len(chain) and state.chained[t.names[chain[0]].space]:
        _link(state, rows, chain, uses.is_question(kind))
    if growth == UNKNOWN:
        unseen = 0
        for block in chain:
            unseen += block != 0 and not rows[block].uses
        growth = growth_of(unseen)
    for i in range(len(chain) - 1, -1, -1):
        block = chain[i]
        if block:
            row, age = rows[block], age_of(state, rows[block])
            if age >= _PAUSE and state.ghost_buckets:  # the pool is full
                state.reread += EPOCHS_PER_POOL / t.accounts[account].names
            is_awaited = uses.is_awaited(state, row, kind)
            is_new = uses.step(state, row, kind, i64(t.blocks[block].leases))
            if age and not is_new and (is_awaited or (age == 1 and uses.is_put(kind))):
                # Another rank or layer. As hits, these would drown the real ones.
                state.careful_until = state.epoch + HORIZON
            else:
                hit_density.count_reuse(state, class_of(row.uses, row.trait), age)
            hit_density.leave_cohort(state, class_of(row.uses, row.trait), age)
            if not row.uses:
                row.uses, row.trait = 1, LAST_BLOCK if i == len(chain) - 1 else growth
            elif is_new:
                row.uses, row.trait = min(row.uses + 1, MAX_USES), trait_of(age, growth)
            _stamp(state, row)
            queues.remove(rows, block)
            if not t.blocks[block].pins:
                queues.add(state, rows, block)


@compiled
def release(
    t: Tables, policy: Policy, chain: np.ndarray, filled: int, has_grown: bool, now: int
) -> None:
    """Queue those of these blocks that have lost their last pin. They age from now.

    `filled` grows with each rank and layer that the last one gets. A node may never see them all,
    so a block is unfinished while it has less than others of its space have lately grown to.
    """
    rows, account = policy.rows, _account_of(t, chain)
    orphans = len(chain) > 0 and queues.is_orphan(rows, chain[0])
    unfinished = False
    if filled:
        finished = policy.state[account].finished[t.names[chain[len(chain) - 1]].space]
        unfinished = filled < finished[_FILLED]
        if has_grown and not unfinished:
            finished[_FILLED], finished[_WHEN] = filled, policy.state[account].now
    for i in range(len(chain) - 1, -1, -1):
        block = chain[i]
        if block and t.blocks[block].first and not t.blocks[block].pins:
            state, row = policy.state[t.blocks[block].account], rows[block]
            state.now = max(state.now, now)
            hit_density.leave_cohort(state, class_of(row.uses, row.trait), age_of(state, row))
            if row.step <= uses.WRITTEN:
                row.began = _due(t, policy, t.blocks[block].account) & 0xFF  # when the put ends
                if row.step != uses.ADMITTED:
                    row.step = uses.UNFINISHED if unfinished else uses.WRITTEN
                if orphans:
                    queues.make_orphan(state, rows, block)
            _stamp(state, row)
            queues.remove(rows, block)
            if row.step == uses.UNFINISHED:
                queues.add_unfinished(state, rows, block)
            else:
                queues.add(state, rows, block)
    _catch_up(t, policy, account)


@compiled
def advance(t: Tables, number: int, size: int) -> None:
    """Note that an account has written so much. That is its clock: a flood ages only its own."""
    account, capacity = t.accounts[number], t.state[0].capacity
    room = min(max(account.share, account.used, capacity // _LEAST_PART, 1), capacity)
    account.allocated += i64(size * (capacity / room))


@compiled
def victim_for(t: Tables, policy: Policy, claimant: int, size: int) -> int:
    """The block that should go so that an account can have `size` more, or 0.

    It is of the account that is furthest over its share, the claimant's counted with that size.
    """
    if t.state[0].accounts == 1:
        return victim(t, policy, claimant)
    found, most = i64(0), 0
    for number in range(t.state[0].accounts):
        excess = t.accounts[number].used + size * (number == claimant) - t.accounts[number].share
        block = victim(t, policy, number) if excess > most else i64(0)
        if block:
            found, most = block, excess
    return found


@compiled
def victim(t: Tables, policy: Policy, number: int) -> int:
    """An account's unpinned block that goes next, or 0. Within a limit, retained ones go last."""
    state, rows = policy.state[number], policy.rows
    too_many = t.accounts[number].retained > t.accounts[number].retention_limit
    while True:
        block = queues.first_spared(state, rows) if too_many else 0
        block = block or queues.first(state, rows)
        sparing = block != 0 and not too_many
        block = block or queues.first_spared(state, rows)
        if block and t.blocks[block].pins:
            queues.remove(rows, block)
        elif sparing and t.blocks[block].retained:
            queues.spare(state, rows, block)
        else:
            return block


@compiled
def stop_sparing(t: Tables, policy: Policy, block: int) -> None:
    """Give a block that is no longer retained the place that its age and uses earn it."""
    if policy.rows[block].older:
        queues.remove(policy.rows, block)
        queues.add(policy.state[t.blocks[block].account], policy.rows, block)


@compiled
def forget(t: Tables, policy: Policy, block: int, evicted: bool) -> None:
    """Stop tracking a block, before it loses its row. An evicted one leaves a ghost."""
    number = t.blocks[block].account
    state, rows = policy.state[number], policy.rows
    row, age = rows[block], age_of(state, rows[block])
    t.accounts[number].names -= 1
    t.accounts[number].evictions += evicted
    if evicted:
        ghosts.fit(state, policy.ghosts, t.state[0].names)
        hashed, count = hash_table.hash_of(t, block), max(i64(row.uses), 1)
        ghosts.add(state, policy.ghosts, hashed, count, i64(row.trait), age)
        seconds = (state.now - row.touched) / 1e9
        state.evicted_ages[min(i64(math.log2(max(2 * seconds, 1.0))), SECONDS_BINS - 1)] += 1
        state.evicted_seconds += seconds
    else:
        hit_density.leave_cohort(state, class_of(row.uses, row.trait), age)
    queues.remove(rows, block)
    queues.set_parent(state, rows, block, i64(0))
    row.children, row.generation = 0, row.generation + 1 & 0xFF


@compiled
def _account_of(t: Tables, chain: np.ndarray) -> int:
    for block in chain:
        if block:
            return i64(t.blocks[block].account)
    return 0


@compiled
def _due(t: Tables, policy: Policy, number: int) -> int:
    """The epoch that an account's traffic has come to."""
    written = t.accounts[number].allocated * EPOCHS_PER_POOL // t.state[0].capacity
    return written + i64(policy.state[number].reread)


@compiled
def _catch_up(t: Tables, policy: Policy, number: int) -> None:
    state, totals = policy.state[number], t.accounts[number]
    epochs = _due(t, policy, number) - state.epoch
    if epochs > 0:
        blocks, has_disk = totals.names, policy.state[0].written_behind
        if state.ghost_buckets:
            shadows.evict(state, blocks)
        for _ in range(epochs):
            queues.merge_oldest(state, policy.rows)
            hit_density.end_epoch(state, blocks)
        hit_density.rank(state, blocks)
        shadows.elect(state, blocks, epochs)
        # New blocks wait for a reader, other ranks or the disk. The shadows see only what the
        # reader would miss, so only with neither of the others may a small pool do without.
        must_keep = blocks >= _LARGE_POOL or has_disk != 0 or state.epoch < state.careful_until
        shadows.follow_leader(state, blocks, epochs + has_disk, must_keep)
        _stop_waiting(t, policy, state, blocks)


@compiled
def _stop_waiting(t: Tables, policy: Policy, state: np.record, blocks: int) -> None:
    """Give unfinished blocks that have waited long enough the place that their class earns."""
    rows, fills = policy.rows, min(_MOST_WAIT / max(blocks, 1), 0.75)
    state.patience = max(round(fills * EPOCHS_PER_POOL), 1)
    block = queues.first_unfinished(state, rows)
    while block and age_of(state, rows[block]) > state.patience:
        finished = state.finished[t.names[block].space]
        if finished[_WHEN] < rows[block].touched:
            finished[_FILLED] = 0  # nor has any other been finished, so no more may come here
        queues.remove(rows, block)
        queues.add(state, rows, block)
        block = queues.first_unfinished(state, rows)


@compiled
def _stamp(state: np.record, row: np.record) -> None:
    state.now += 1
    row.touched, row.epoch = state.now, state.epoch & 0xFFFF
    state.cohorts[class_of(row.uses, row.trait), state.epoch % HORIZON] += 1


@compiled
def _link(state: np.record, rows: np.ndarray, chain: np.ndarray, from_root: bool) -> None:
    """Make each block the child of the one before it. Keys may be anything, so mind rings."""
    if not from_root:
        for i in range(1, len(chain)):
            block, parent = chain[i], chain[i - 1]
            alone = not rows[block].children and not queues.parent_of(rows, block)
            if alone and block and parent != block and not queues.is_orphan(rows, parent):
                queues.set_parent(state, rows, block, parent)
        return
    count, moved_a_parent = 0, False
    while count < len(chain) and chain[count]:
        count += 1
    # Backwards, so that a key that stands twice keeps the parent of its first place.
    for i in range(count - 1, 0, -1):
        block, parent = chain[i], chain[i - 1]
        if parent != block and parent != queues.parent_of(rows, block):
            moved_a_parent |= rows[block].children != 0
            queues.set_parent(state, rows, block, parent)
    if moved_a_parent or queues.is_orphan(rows, chain[0]):
        queues.set_parent(state, rows, chain[0], i64(0))
