"""Kills a process as it slides one tenant's blocks aside for another's, and checks what it left.

python -m tests.daemon.kill_slide FILE ROUNDS SEED
"""

import asyncio
import gc
import mmap
import random
import signal
import sys

import numpy as np

from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.warmup import warm_up
from kvd.geometry.model import model_under, space_of
from kvd.geometry.shard import wants_of
from kvd.store import Leases
from tests.daemon.killing import kill_during
from tests.daemon.pools import MODELS, OpenPool, keys_of, model_of

POOL_SIZE = 8 << 20
SMALL = model_under(MODELS[0]._key_scheme, "small", 1, model_of("a", 4096).groups, "red")
LARGE = model_under(MODELS[0]._key_scheme, "large", 1, model_of("a", 65536).groups, "blue")
MODELS += SMALL, LARGE


def kept_in(round_):
    """Every other one of the small blocks that fill the pool."""
    return round_ * 1000 + np.arange(0, 128, 2)


async def work(path, round_, phase):
    pool = OpenPool(path, POOL_SIZE, CpuMover(1))
    store, kept = pool.store, kept_in(round_)
    store.shares.set({"red": POOL_SIZE // 2, "blue": POOL_SIZE // 2})
    await store.clear(None)
    await pool.put(SMALL, np.sort([*kept, *kept + 1]))
    await store.remove([space_of(SMALL, None)], keys_of(kept + 1))
    await Leases(store, POOL_SIZE).grant(SMALL, wants_of(SMALL, ()), keys_of(kept[:32]), ttl=3600)
    rows = store.find(space_of(SMALL, None), keys_of(kept))
    extents = store.survey(rows)[0].extents[:, 0]
    before = store.addresses(extents)
    phase[0] = 1
    await pool.put(LARGE, kept[:4])
    phase[0] = 2 + (store.addresses(extents) != before).sum()
    signal.pause()


def kill_a_writer(path, round_, rng):
    """Returns how many blocks slid, if the writer got to the end, as it does in round 0."""
    phase = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    goal = 1 if round_ else 2
    kill_during(lambda: work(path, round_, phase), lambda: phase[0] >= goal, rng.uniform(0, 0.004))
    return max(int(phase[0]) - 2, 0)


async def check(path, mover, round_):
    """Returns how many small blocks were lost."""
    pool, kept = OpenPool(path, POOL_SIZE, mover), kept_in(round_)
    assert pool.file.survives, "the pool started empty"
    pool.check_books()
    await pool.served(LARGE, kept[:4])
    lost = int((~await pool.served(SMALL, kept)).any(axis=1).sum())
    assert lost <= 1, "more was lost than the piece that was moving"
    pool.close()
    return lost


def main(path, rounds, seed):
    rng, mover, slid, lost = random.Random(int(seed)), CpuMover(1), 0, 0
    asyncio.run(warm_up())
    gc.freeze()
    for round_ in range(int(rounds)):
        slid += kill_a_writer(path, round_, rng)
        lost += asyncio.run(check(path, mover, round_))
    print(f'{{"slid": {slid}, "lost": {lost}}}')


if __name__ == "__main__":
    main(*sys.argv[1:])
