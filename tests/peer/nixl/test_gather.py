"""A gathered batch puts the same bytes in the same places."""

import ctypes

import numpy as np

from kvd.peer.nixl.gather import Gatherer

RUN = 4096


def scattered_batch(pool, target, count=64):
    order = np.random.default_rng(0).permutation(len(pool) // RUN)[:count]
    homes = target.ctypes.data + RUN * (np.arange(count) + np.arange(count) // 40)  # one gap
    return np.column_stack([pool.ctypes.data + RUN * order, homes, np.full(count, RUN)])


def landed(batch, target):
    target[:] = 0
    for source, destination, size in batch.tolist():
        ctypes.memmove(destination, source, size)
    return target.tobytes()


def test_short_runs_are_joined_while_buffers_last():
    pool = np.random.default_rng(1).integers(1, 256, 1 << 20, np.uint8)
    target, gatherer = np.zeros(1 << 20, np.uint8), Gatherer(pool.ctypes.data, len(pool))
    batches = [scattered_batch(pool, target, count) for count in range(55, 64)]
    sent = [gatherer.gather(batch) for batch in batches]
    assert [len(joined) for joined, _ in sent] == [2] * 8 + [63]
    for batch, (joined, _) in zip(batches, sent, strict=True):
        assert landed(joined, target) == landed(batch, target)
    gatherer.give_back(sent[0][1])
    assert len(gatherer.gather(batches[-1])[0]) == 2
