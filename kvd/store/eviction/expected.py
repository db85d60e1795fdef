"""Notes the keys that a lookup missed, so that each finds its parent however it is put."""

import numpy as np

from kvd.store.eviction import ghosts
from kvd.store.eviction.classes import EPOCHS_PER_POOL, LAST_BLOCK, growth_of
from kvd.store.eviction.policy import EXPECTED_KEYS, Policy
from kvd.store.index import hash_table
from kvd.store.index.tables import Tables
from kvd.system.native import compiled, i64

# A key's note has its growth, flags, account and space. An UNPROVEN key was never seen,
# and stands after a sixteenth of a pool of such keys. The flags after it are for `admission`.
NOTE, GROWTH, _ACCOUNT_SHIFT, SPACE_SHIFT = 5, 7, 8, 16
_FOLLOWS, UNPROVEN, DECIDED, DECLINED, BEYOND = 8, 16, 32, 64, 128
MOST_KEYS = 1 << 14  # of one request. For each, `note` may search twice
_LOST_GHOSTS = 4  # a full bucket drops ghosts early, so a known chain may lack a few in a row


@compiled
def note(t: Tables, policy: Policy, account: int, space: int, keys: np.ndarray, count: int) -> int:
    """Note the keys that a request missed, which found `count`. Returns its growth."""
    state, own, known = policy.state[0], policy.state[account], count
    for i in range(count, len(keys)):
        if i - known > _LOST_GHOSTS:
            break
        has_ghost = ghosts.find(own, policy.ghosts, hash_of(space, keys[i]), False)[0]
        if has_ghost or hash_table.find(t, space, keys[i]):
            known = i + 1
    growth, start = growth_of(len(keys) - known), max(count - 1, 0)
    unproven = known + t.accounts[account].names // EPOCHS_PER_POOL
    if len(keys) >= MOST_KEYS:  # its end may be cut off, and would be stored without its middle
        unproven = len(keys)
    owner = account << _ACCOUNT_SHIFT | space << SPACE_SHIFT
    for i in range(start, min(len(keys), start + EXPECTED_KEYS)):
        place = state.expected % EXPECTED_KEYS
        state.expected += 1
        for word in range(NOTE):
            policy.expected[place, word] = keys[i, word]
        is_last = i == len(keys) - 1 and i >= known
        flags = _FOLLOWS * (i > start) | UNPROVEN * (i >= unproven) | owner
        policy.expected[place, NOTE] = (LAST_BLOCK if is_last else growth) | flags
        if i >= count:
            policy.places[hash_of(account, keys[i]) & len(policy.places) - 1] = place
    return growth


@compiled
def find(t: Tables, policy: Policy, block: int) -> tuple[int, int]:
    """A new block's growth and parent, or -1 and 0 if no recent lookup missed it."""
    state, name = policy.state[0], t.names[block]
    place = place_of(
        policy, i64(t.blocks[block].account), name.key, i64(name.key_size), state.matched
    )
    if place < 0:
        return -1, 0
    state.matched, before = place, policy.expected[(place - 1) % EXPECTED_KEYS]
    parent = hash_table.find(t, i64(name.space), before) if follows(policy, place) else 0
    return i64(policy.expected[place, NOTE]) & GROWTH, parent


@compiled
def place_of(policy: Policy, account: int, key: np.ndarray, size: int, previous: int) -> int:
    """Where an account's key is noted, or -1. `previous` is the place of the last one sought."""
    # Keys mostly come in order, and the second try finds those that lost their entry in `places`.
    hashed = i64(policy.places[hash_of(account, key) & len(policy.places) - 1])
    for place in (hashed, (previous + 1) % EXPECTED_KEYS):
        same = policy.expected[place, 4] == size
        same &= i64(policy.expected[place, NOTE]) >> _ACCOUNT_SHIFT & 0xFF == account
        for word in range(4):
            same &= policy.expected[place, word] == key[word]
        if same:
            return place
    return -1


@compiled
def follows(policy: Policy, place: int) -> bool:
    """Whether the key that is noted before this one is its parent."""
    is_oldest = place == policy.state[0].expected % EXPECTED_KEYS
    return (i64(policy.expected[place, NOTE]) & _FOLLOWS) != 0 and not is_oldest


@compiled
def hash_of(space: int, key: np.ndarray) -> int:
    return hash_table.hash_words(space, key[0], key[1], key[2], key[3])
