"""Notes the keys that a lookup missed, so that each finds its parent however it is put."""

import numpy as np

from kvd.store.eviction import ghosts
from kvd.store.eviction.classes import LAST_BLOCK, growth_of
from kvd.store.eviction.policy import EXPECTED_KEYS, Policy
from kvd.store.index import hash_table
from kvd.store.index.tables import Tables
from kvd.system.native import compiled, i64

# A key's note is its growth, and whether the key before it in the table is its parent.
_NOTE, _FOLLOWS = 5, 8
_LOST_GHOSTS = 4  # a full bucket drops ghosts early, so a known chain may lack a few in a row


@compiled
def note(t: Tables, policy: Policy, space: int, keys: np.ndarray, count: int) -> int:
    """Note the keys that a request missed, which found `count`. Returns its growth."""
    state, known = policy.state[0], count
    own = policy.state[t.state[0].account_of[space]]
    for i in range(count, len(keys)):
        if i - known > _LOST_GHOSTS:
            break
        has_ghost = ghosts.find(own, policy.ghosts, _hash(space, keys[i]), False)[0]
        if has_ghost or hash_table.find(t, space, keys[i]):
            known = i + 1
    growth, start = growth_of(len(keys) - known), max(count - 1, 0)
    for i in range(start, min(len(keys), start + EXPECTED_KEYS)):
        place = state.expected % EXPECTED_KEYS
        state.expected += 1
        for word in range(_NOTE):
            policy.expected[place, word] = keys[i, word]
        is_last = i == len(keys) - 1 and i >= known
        policy.expected[place, _NOTE] = (LAST_BLOCK if is_last else growth) | _FOLLOWS * (i > start)
        if i >= count:
            policy.places[_hash(0, keys[i]) & len(policy.places) - 1] = place
    return growth


@compiled
def find(t: Tables, policy: Policy, block: int) -> tuple[int, int]:
    """A new block's growth and parent, or -1 and 0 if no recent lookup missed it."""
    state, name = policy.state[0], t.names[block]
    # Keys mostly come in order, and the second try finds those that lost their entry in `places`.
    hashed = i64(policy.places[_hash(0, name.key) & len(policy.places) - 1])
    for place in (hashed, (state.matched + 1) % EXPECTED_KEYS):
        same = policy.expected[place, 4] == name.key_size
        for word in range(4):
            same &= policy.expected[place, word] == name.key[word]
        if same:
            state.matched, noted = place, i64(policy.expected[place, _NOTE])
            before = policy.expected[(place - 1) % EXPECTED_KEYS]
            follows = noted & _FOLLOWS and place != state.expected % EXPECTED_KEYS
            return noted & ~_FOLLOWS, hash_table.find(t, i64(name.space), before) if follows else 0
    return -1, 0


@compiled
def _hash(space: int, key: np.ndarray) -> int:
    return hash_table.hash_words(space, key[0], key[1], key[2], key[3])
