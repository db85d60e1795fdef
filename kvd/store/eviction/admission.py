"""Declines the tail of a long new prompt, if room for it would cost blocks that promise much more.

The choice is made once for each lookup, and kept with the keys that it missed. So all ranks,
layers, chunks and groups of a request store the same blocks.
"""

import numpy as np

from kvd.store.eviction import advance, expected, ghosts, queues, victim_for
from kvd.store.eviction.classes import CLASSES, class_of
from kvd.store.eviction.expected import (
    BEYOND,
    DECIDED,
    DECLINED,
    GROWTH,
    NOTE,
    SPACE_SHIFT,
    UNPROVEN,
)
from kvd.store.eviction.policy import BIN_OF, EXPECTED_KEYS, HORIZON, Policy, age_of
from kvd.store.index import hash_table
from kvd.store.index.tables import Tables
from kvd.system.native import compiled, i64

_MARGIN = 2  # a block must be worth more than so many times a new one to keep it out
_MOST_STEPS = 1 << 13  # of the search for room; then the prompt gets the benefit of the doubt


@compiled
def admitted(t: Tables, policy: Policy, space: int, keys: np.ndarray, least: int) -> int:
    """How many leading keys of a put to store, and at least `least`. The rest become ghosts."""
    number = i64(t.state[0].account_of[space])
    state, shared = policy.state[number], policy.state[0]
    if not state.ghost_buckets or shared.written_behind:  # never full; or a disk wants them all
        return len(keys)
    count, growth, place = len(keys), 0, shared.matched
    for i in range(len(keys)):
        place = expected.place_of(policy, number, keys[i], i64(keys[i, 4]), place)
        if place >= 0:
            if not _note(policy, place) & DECIDED:
                _decide(t, policy, number, place)
            if _note(policy, place) & DECLINED:
                count, growth = max(i, least), _note(policy, place) & GROWTH
                break
    for i in range(len(keys) - 1, count - 1, -1):
        if hash_table.find(t, space, keys[i]):  # it is begun, leased or awaited
            count = i + 1
            break
    for i in range(count, len(keys)):
        place = expected.place_of(policy, number, keys[i], i64(keys[i, 4]), place)
        if place >= 0 and _note(policy, place) & BEYOND:
            break
        hashed = expected.hash_of(space, keys[i])
        if not ghosts.find(state, policy.ghosts, hashed, False)[0]:  # else another rank was first
            # As if it had come and gone, so that what is learnt does not depend on this choice.
            ghosts.add(state, policy.ghosts, hashed, i64(1), growth, i64(0))
            state.cohorts[growth, state.epoch % HORIZON] += 1
            advance(t, number, _block_size(t, space))
            state.declined += 1
    return count


@compiled
def _decide(t: Tables, policy: Policy, number: int, place: int) -> None:
    """Mark all the keys that one lookup missed, of which one is noted at `place`."""
    while expected.follows(policy, place):
        place = (place - 1) % EXPECTED_KEYS
    space, length = _note(policy, place) >> SPACE_SHIFT, 1
    while expected.follows(policy, (place + length) % EXPECTED_KEYS):
        length += 1
    fitting, size = length, _block_size(t, space)
    is_long = _note(policy, (place + length - 1) % EXPECTED_KEYS) & UNPROVEN
    if is_long and size and policy.state[number].chained[space]:
        there = 0
        for i in range(length):
            there += hash_table.find(t, space, policy.expected[(place + i) % EXPECTED_KEYS]) != 0
        growth = _note(policy, place) & GROWTH
        fitting = there + _cheap_room(t, policy, number, growth, (length - there) * size) // size
    # A put would end where the pool does. What lies beyond must not age it, or crowd out ghosts.
    most = max(t.accounts[number].share, t.accounts[number].used) // max(size, 1)
    for i in range(length):
        at = (place + i) % EXPECTED_KEYS
        is_declined = i >= fitting and (_note(policy, at) & UNPROVEN) != 0
        is_beyond = is_declined and i >= most
        policy.state[number].declined += is_beyond
        flags = DECIDED | DECLINED * is_declined | BEYOND * is_beyond
        policy.expected[at, NOTE] = _note(policy, at) | flags


@compiled
def _cheap_room(t: Tables, policy: Policy, number: int, growth: int, wanted: int) -> int:
    """The room that an account's new blocks can have at little cost, counted up to `wanted`."""
    state, rows, account = policy.state[number], policy.rows, t.accounts[number]
    victim = victim_for(t, policy, number, wanted)
    if not victim or t.blocks[victim].account != number or queues.is_orphan(rows, victim):
        return wanted
    room, steps = max(t.state[0].free, account.share - account.used), 0
    most = _MARGIN * state.worth[growth, 0]
    for kind in range(CLASSES):
        for age in range(HORIZON):
            head = queues.head_of(state, kind, age)
            end = i64(rows[head].newer) if state.worth[kind, BIN_OF[age]] <= most else head
            while end != head:
                block = end
                while block and not (t.blocks[block].pins or t.blocks[block].retained):
                    room, steps = room + i64(t.blocks[block].size), steps + 1
                    block = queues.parent_of(rows, block)
                    row = rows[block]
                    worth = state.worth[class_of(row.uses, row.trait), BIN_OF[age_of(state, row)]]
                    if row.children > 1 or worth > most or room >= wanted or steps > _MOST_STEPS:
                        break
                end, steps = i64(rows[end].newer), steps + 1
                if room >= wanted or steps > _MOST_STEPS:
                    return wanted
    return room


@compiled
def _block_size(t: Tables, space: int) -> int:
    """The mean of a space's stored blocks. A node may see only some ranks of each."""
    return t.usage[space].granules // max(t.usage[space].blocks, 1)


@compiled
def _note(policy: Policy, place: int) -> int:
    return i64(policy.expected[place, NOTE])
