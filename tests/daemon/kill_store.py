"""Kills a process that works on a pool file, at random instants, and checks what it left.

    python -m tests.daemon.kill_store FILE ROUNDS SEED

A fork starts a hundred times faster than a daemon, and spends its life in the store's code.
"""

import asyncio
import gc
import itertools
import logging
import mmap
import random
import signal
import sys

import numpy as np

from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.warmup import warm_up
from tests.daemon.killing import kill_during
from tests.daemon.pools import MODELS, OpenPool

POOL_SIZE = 8 << 20
BATCH = 200
ROOMY_STEPS = 6  # these fit an empty pool; later ones evict


def step_of(round_, step):
    """The model and the block numbers of one write."""
    first = (round_ * 1000 + step) * BATCH
    return MODELS[(round_ + step) % len(MODELS)], np.arange(first, first + BATCH)


async def work(path, round_, done):
    """`done` counts the commits: two for each step, since it writes a layer at a time."""
    pool = OpenPool(path, POOL_SIZE, CpuMover(1))
    if round_ % 2:
        await pool.store.clear(None)
    done[0] = 0
    for step in itertools.count():
        for layer in (0, 1):
            await pool.put(*step_of(round_, step), [layer])
            done[0] += 1
        if round_ % 2 and step + 1 == ROOMY_STEPS:
            signal.pause()


def kill_a_writer(path, round_, rng):
    done = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    done[0] = -1
    # A quarter of the kills come during recovery, the others after some commits.
    goal = rng.randrange(2 * ROOMY_STEPS if round_ % 2 else 40) if rng.random() < 0.75 else -1
    delay = rng.uniform(0, 0.002 if goal >= 0 else 0.02)
    kill_during(lambda: work(path, round_, done), lambda: done[0] >= goal, delay)
    return int(done[0])


async def check(path, mover, history):
    """Returns how many layers of blocks were served."""
    pool = OpenPool(path, POOL_SIZE, mover)
    assert pool.file.survives or not history, "the pool started empty"
    pool.check_books()
    total = 0
    for round_, commits in history[-2:]:
        for step in range(commits // 2 + 1):
            served = await pool.served(*step_of(round_, step))
            total += served.sum()
            if round_ % 2 and round_ == history[-1][0]:
                assert served[:, : max(commits - 2 * step, 0)].all(), "a commit was lost"
    pool.close()
    return total


def main(path, rounds, seed):
    logging.basicConfig()
    rng, mover, history, total = random.Random(int(seed)), CpuMover(1), [], 0
    asyncio.run(warm_up())
    asyncio.run(check(path, mover, history))
    gc.freeze()
    for round_ in range(int(rounds)):
        history.append((round_, kill_a_writer(path, round_, rng)))
        total += asyncio.run(check(path, mover, history))
    print(total)


if __name__ == "__main__":
    main(*sys.argv[1:])
