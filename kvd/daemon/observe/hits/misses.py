"""Finds why a pull ended where it did."""

import numpy as np

from kvd.daemon.observe.hits.evicted import Evicted
from kvd.disk import Disk
from kvd.geometry.shard import Wants
from kvd.store import Store, resumable

_MOST_BLOCKS = 1 << 14  # that are looked at, so that the event loop does not pause


def explain_miss(
    store: Store, disk: Disk | None, evicted: Evicted, wants: Wants, keys: np.ndarray, count: int
) -> tuple[int, str]:
    """How many keys after the first `count` were stored once, and why they are of no use now.

    Keys form a chain, so a trace of one block shows that those before it were stored too.
    """
    keys = keys[: count + max(_MOST_BLOCKS // len(wants), 1)]
    rest = keys[count:]
    evicted.catch_up()
    known = np.zeros(len(rest), np.bool_)
    begun, gone = {}, {}
    for space in wants:
        begun[space] = store.begun(store.find(space, rest))
        if disk:
            begun[space] |= disk.inventory(space, rest).begun
        gone[space] = evicted.has(space, rest)
        known |= begun[space] | gone[space]
    if not len(traces := known.nonzero()[0]):
        return 0, ""

    lost = int(traces[-1]) + 1
    if not any(there[0] for there in begun.values()):
        return lost, "evicted"
    whole = {}
    for space, wanted in wants.items():
        # From the start of a window that reaches the missed keys.
        start = space.needed(count).start if space.group.window else count
        some, whole[space] = keys[start:], np.ones(len(keys), np.bool_)
        whole[space][start:] = store.whole(space, store.find(space, some), wanted)
        if disk:
            whole[space][start:] |= disk.has_whole(space, some)
    if resumable(whole, len(keys)) > count:
        return lost, "no_room"
    is_partial = any(begun[space][0] and not whole[space][count] for space in wants)
    was_evicted = any((gone[space] & ~begun[space]).any() for space in wants)
    return lost, "evicted" if was_evicted and not is_partial else "incomplete"
