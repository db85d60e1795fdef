"""Hits beside LRU's, on generated workloads that reward different policies."""

import random

import pytest

from tests.store.eviction.rig import Rig, chain, lru_hits

POOL = 1024


def chats(rng):
    """A few short conversations go on and on, among long prompts that never come back."""
    system, open_chats = chain(2), []
    for _ in range(600):
        if rng.random() < 0.5:
            yield system + chain(rng.randint(30, 90))
        else:
            goes_on = len(open_chats) > 24 and open_chats.pop(rng.randrange(8))
            older = goes_on if goes_on and rng.random() < 0.8 else system + chain(10)
            open_chats.append(older + chain(2))
            yield open_chats[-1]


def short_lives(rng):
    """Each prompt comes three times and never again, so a block's uses say that it is finished."""
    arrivals = []
    for start in range(200):
        keys = chain(rng.randint(20, 60))
        arrivals += [(start + 8 * turn + 2 * rng.random(), keys) for turn in range(3)]
    return [keys for _, keys in sorted(arrivals)]


def recency(rng):
    """The more recent a prompt, the likelier it comes again: LRU is the best that can be done."""
    stack = []
    for _ in range(600):
        depth = int(rng.expovariate(1 / 12))
        again = depth < len(stack) and rng.random() < 0.6
        stack.append(stack.pop(-1 - depth) if again else chain(rng.randint(20, 60)))
        yield stack[-1]


def put_all(rig, requests):
    for keys in requests:
        yield rig.lookup(keys)
        rig.put(keys)


def put_missing(rig, requests):
    return map(rig.request, requests)


def leases_ranks_and_chunks_interleaved(rig, requests):
    for pair in zip(requests[::2], requests[1::2], strict=True):
        leases = [rig.lease(keys) for keys in pair]
        for rank in range(2):
            for keys, lease in zip(pair, leases, strict=True):
                rig.get(keys[: lease.count], tp=(rank, 2))
                for start in range(lease.count, len(keys), 48):
                    rig.put(keys[start : start + 48], tp=(rank, 2))
        for lease in leases:
            yield lease.count
            rig.release(lease)


@pytest.mark.parametrize(
    ("workload", "client", "least"),
    [
        (chats, put_all, 1.5),
        (chats, put_missing, 1.5),
        (chats, leases_ranks_and_chunks_interleaved, 1.5),
        (short_lives, put_all, 0.95),
        (recency, put_all, 0.95),
    ],
)
def test_hits_beside_lru(workload, client, least):
    requests = list(workload(random.Random(0)))
    assert sum(client(Rig(POOL), requests)) >= least * lru_hits(requests, POOL) > POOL
