"""Kills a process that resizes a pool file, again and again, and checks what is left.

    python -m tests.daemon.kill_resize FILE ROUNDS SEED

A kill comes before a random line of the resize's Python, or as a fault in the middle of a piece's
move. It prints how many came where.
"""

import asyncio
import ctypes
import gc
import json
import logging
import mmap
import os
import random
import resource
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np

import kvd
from kvd.copy.cpu.mover import CpuMover
from kvd.store.index import moves
from tests.daemon.pools import MODELS, OpenPool

# Its slots are long enough to slide over themselves.
MODELS.append(
    kvd.Model("d", block_tokens=1, layers=2, kv_heads=1, head_dim=4000, dtype="int64", planes=1)
)
LARGEST_SLOT = 65536
SIZES = [300 << 10, 1 << 20, (2 << 20) + 4096, 3 << 20, 5 << 20]
MOVING_AT = 100
TRACED = ("pool_file.py", "pool_header.py", "shrinking.py", "startup.py")


def die_at_line(count):
    def trace(frame, event, _):
        nonlocal count
        count -= event == "line"
        if not count:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename.endswith(TRACED) else None

    sys.settrace(trace)


def die_in_a_move(rng):
    """Take away a page that some piece is about to be copied to."""
    move_all = moves.move_all

    def faulty(tables, note, slots, extents, places, sizes):
        if len(places):
            (piece,) = rng.choices(range(len(places)), sizes**2)
            page = slots[places[piece] + rng.randrange(sizes[piece])].ctypes.data & -mmap.PAGESIZE
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.PROT_READ)
        move_all(tables, note, slots, extents, places, sizes)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    moves.move_all = faulty


def kill_a_resize(path, size, rng):
    """Returns where the kill came."""
    line = rng.randrange(60, 220) if rng.random() < 0.6 else 0
    gc.collect()  # a child does not inherit a pool's mapping, and must not unmap it
    with open(path, "rb") as file:
        before = os.pread(file.fileno(), 24, 0)
        if not (pid := os.fork()):
            try:
                die_at_line(line) if line else die_in_a_move(rng)
                OpenPool(path, size, None)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL if line else -signal.SIGSEGV)
        if status == -signal.SIGSEGV:
            assert any(os.pread(file.fileno(), 4, MOVING_AT)), "it died outside a move"
            return "moving"
        switched = os.pread(file.fileno(), 24, 0) != before
    return "never" if not status else "after the switch" if switched else "before the switch"


async def served(pool, numbers):
    """The layers that each block has, as {(model's place, number): layers}."""
    found = {}
    for place, model in enumerate(MODELS):
        layers = await pool.served(model, numbers)
        found |= {(place, numbers[i]): layers[i].tolist() for i in np.flatnonzero(layers.any(1))}
    return found


def close(pool):
    pool.close()
    for thread in threading.enumerate():
        if thread.name == "mapping":
            thread.join()


async def main(path, rounds, seed):
    logging.basicConfig()
    rng, mover, kills, count = random.Random(int(seed)), CpuMover(1), Counter(), 0
    close(OpenPool(path, SIZES[-1], mover))
    pool = OpenPool(path, size := SIZES[-2], mover)  # which loads all code before the forks
    gc.freeze()
    for _ in range(int(rounds)):
        for _ in range(size >> 16):
            numbers = np.arange(count, count := count + rng.randint(1, 6))
            model = rng.choice(MODELS)
            for layers in rng.choice([[None], [None], [[0]], [[0], [1]]]):
                await pool.put(model, numbers, layers)
        numbers = np.arange(count)
        before, stored = await served(pool, numbers), pool.store.usage().stored
        close(pool)
        tried = [rng.choice([s for s in SIZES if s != size]) for _ in range(rng.randint(1, 2))]
        kills.update(kill_a_resize(path, other, rng) for other in tried)
        size = rng.choice([size, tried[-1], rng.choice(SIZES)])
        pool = OpenPool(path, size, mover)
        pool.check_books()
        after, least = await served(pool, numbers), min(size, *tried)
        assert after.items() <= before.items(), "a block lost a part"
        if stored <= least:
            assert after == before, "a block was lost"
        else:
            assert pool.store.usage().stored > least - LARGEST_SLOT, "too many were dropped"
        assert Path(path).stat().st_blocks * 512 <= size + (14 << 20), "memory was not given back"
    print(json.dumps(kills))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
