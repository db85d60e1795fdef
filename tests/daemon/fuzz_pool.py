"""Damages the header, catalog and index of a pool file, and opens and uses it.

    python -m tests.daemon.fuzz_pool FILE ROUNDS SEED

It runs in a process of its own, since a failure may be a segmentation fault.
"""

import asyncio
import json
import logging
import os
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import kvd
from kvd.copy.cpu.mover import CpuMover
from tests.daemon.pools import MODELS, OpenPool

POOL_SIZE = 128 << 10
SLOTS_BYTES = 2 << 20  # the file's last part
NUMBERS = np.arange(128)
PAGE = 4096


async def used_pool(path, mover):
    """With whole and half-written blocks, holes, and rows and numbers that were used twice."""
    pool = OpenPool(path, POOL_SIZE, mover)
    a, b, c = MODELS
    await pool.put(c, NUMBERS[40:50])
    await pool.put(a, NUMBERS[:12])
    await pool.store.clear("c")
    await pool.put(b, NUMBERS[:8], [0])
    await pool.put(b, NUMBERS[:4], [1])
    await pool.put(c, NUMBERS[:4])
    pool.close()
    pages = np.fromfile(path, np.uint8).reshape(-1, PAGE)
    return {n * PAGE: pages[n].tobytes() for n in np.flatnonzero(pages.any(axis=1)).tolist()}


def damage(fd, size, pages, rng):
    books = [offset for offset in pages if offset < size - SLOTS_BYTES]
    start = rng.choice(books)
    used = len(pages[start].rstrip(b"\0")) + 16
    at, kind = start + rng.randrange(used), rng.random()
    if kind < 0.55:
        data = bytes([os.pread(fd, 1, at).ljust(1, b"\0")[0] ^ 1 << rng.randrange(8)])
    elif kind < 0.7:
        data = rng.randbytes(rng.randint(1, 64))
    elif kind < 0.8:
        data = rng.choice([b"\0", b"\xff"]) * rng.choice([2, 4, 8, 64, PAGE])
    elif kind < 0.98:  # other rows' values, which look right
        at -= at % 4
        data = os.pread(fd, rng.choice([4, 8, 36, 40]), start + rng.randrange(0, used, 4))
    else:
        return os.ftruncate(fd, rng.choice([rng.randrange(size), at, size + PAGE]))
    os.pwrite(fd, data, at)


async def outcome(path, mover):
    before = os.stat(path)
    try:
        pool = OpenPool(path, POOL_SIZE, mover)
    except kvd.InvalidRequest:
        after = os.stat(path)
        assert (after.st_mtime_ns, after.st_size) == (before.st_mtime_ns, before.st_size)
        return "refused"
    pool.check_books()
    served = sum([(await pool.served(model, NUMBERS)).sum() for model in MODELS])
    # The books must also bear more work, which evicts all that was recovered.
    for model in MODELS:
        await pool.put(model, NUMBERS[100:120])
        assert (await pool.served(model, NUMBERS))[100].all()
    pool.check_books()
    pool.close()
    return "recovered" if served else "empty"


async def main(path, rounds, seed):
    logging.disable()
    rng, mover, outcomes = random.Random(int(seed)), CpuMover(1), Counter()
    pages = await used_pool(path, mover)
    size = os.stat(path).st_size
    for _ in range(int(rounds)):
        with Path(path).open("w+b") as file:
            file.truncate(size)
            for offset, data in pages.items():
                os.pwrite(file.fileno(), data, offset)
            for _ in range(rng.choice([1, 1, 1, 2, 5])):
                damage(file.fileno(), size, pages, rng)
        outcomes[await outcome(path, mover)] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
