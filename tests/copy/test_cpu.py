"""The copy threads: gets go first, and a cancelled copy ends only once it has stopped."""

import asyncio
import threading

import numpy as np
import pytest

from kvd.copy.cpu.mover import CpuMover
from kvd.geometry.plan import COLUMNS, LOOPS, PAGE_STRIDE, RUN, WORKER, Move, Plan

PAGE = 4096


def move_of(worker, pool):
    """Page i of `worker` and slot i of `pool`."""
    rows = np.zeros((1, COLUMNS), np.int64)
    rows[0, LOOPS::3] = 1
    rows[0, [WORKER, PAGE_STRIDE, RUN]] = worker.ctypes.data, PAGE, PAGE
    pages = np.arange(worker.nbytes // PAGE)
    return Move(Plan(rows, PAGE), pool.ctypes.data + pages * PAGE, pages.reshape(-1, 1))


def buffers(size):
    return np.arange(1, size // 8 + 1), np.zeros(size // 8, np.int64)


def test_a_get_passes_waiting_puts():
    gate, order = threading.Event(), []
    mover = CpuMover(1, on_start=gate.wait)
    pairs = [buffers(PAGE) for _ in range(3)]
    futures = [mover.submit([move_of(*pair)], to_pool=i < 2) for i, pair in enumerate(pairs)]
    for index, future in enumerate(futures):
        future.add_done_callback(lambda _, index=index: order.append(index))
    gate.set()
    futures[1].result(60)
    assert order[:2] == [2, 0]


def test_a_put_that_gives_way_again_and_again_is_complete():
    mover, (worker, pool), small = CpuMover(3), buffers(128 << 20), buffers(PAGE)
    put = mover.submit([move_of(worker, pool)], to_pool=True)
    while not put.done():
        mover.submit([move_of(*small)], to_pool=False).result(60)
    assert np.array_equal(pool, worker)


def test_a_cancelled_copy_ends_only_when_the_threads_have_let_go():
    gate, (worker, pool) = threading.Event(), buffers(PAGE)
    mover = CpuMover(1, on_start=gate.wait)

    async def scenario():
        task = asyncio.create_task(mover.run([move_of(worker, pool)], to_pool=True))
        for _ in range(2):
            await asyncio.sleep(0.01)
            task.cancel()
        await asyncio.sleep(0.01)
        assert not task.done()
        gate.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(scenario())
    assert not pool.any()


def test_a_flood_of_gets_takes_turns_with_another_tenants_puts():
    gate, order = threading.Event(), []
    mover = CpuMover(1, on_start=gate.wait)
    tenants, moves = ["red"] * 20 + ["blue"] * 3, [move_of(*(pair := buffers(PAGE)))]
    futures = [mover.submit(moves, tenant == "blue", tenant) for tenant in tenants]
    for tenant, future in zip(tenants, futures, strict=True):
        future.add_done_callback(lambda _, tenant=tenant: order.append(tenant))
    gate.set()
    futures[19].result(60)
    assert order[:6] == ["red", "blue"] * 3 and (pair[0] == pair[1]).all()
