"""The copy threads: gets go first, and a cancelled copy ends only once it has stopped."""

import asyncio
import threading

import numpy as np
import pytest

from kvd.copy.cpu.chunks import Chunks, Job
from kvd.copy.cpu.kernel import copy_rows
from kvd.copy.cpu.mover import CpuMover
from kvd.geometry.plan import COLUMNS, LOOPS, PAGE_STRIDE, RUN, SLOT, WORKER, Move, Plan
from kvd.geometry.plan import PAGE as PAGE_COLUMN
from tests.daemons import wait_until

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


def strided_get(pool, first, step, rows, rng):
    """A get of every `step`th run of 256 bytes, from the `first` on, into pages of its own."""
    keys, per_row = len(pool), pool.shape[1] // rows // step
    worker = np.zeros((keys * rows, per_row, 32), np.int64)
    pages = rng.permutation(len(worker)).reshape(keys, rows)
    table = np.zeros((rows, COLUMNS), np.int64)
    table[:, LOOPS::3] = 1
    table[:, [WORKER, PAGE_STRIDE, RUN]] = worker.ctypes.data, worker.strides[0], 256
    table[:, -3:] = per_row, 256, 256 * step
    table[:, PAGE_COLUMN] = np.arange(rows)
    table[:, SLOT] = (first + np.arange(rows) * per_row * step) * 256
    slots = pool.ctypes.data + np.arange(keys) * pool.strides[0]
    move = Move(Plan(table, rows * per_row * 256), slots, pages)
    return move, lambda: np.array_equal(worker[pages].reshape(keys, -1, 32), pool[:, first::step])


@pytest.fixture(scope="module")
def blocks():
    return np.random.default_rng(0).integers(1, 1 << 62, (96, 2048, 32))


@pytest.mark.parametrize("seed", range(8))
def test_gets_of_the_same_blocks_have_their_own_bytes_whenever_they_come(blocks, seed):
    rng, queue, ended = np.random.default_rng(seed), Chunks(), []
    most_together, never = 0, np.zeros(1, np.int64)
    step, rows = rng.choice([1, 2]), rng.choice([1, 4])

    def copy_one():
        nonlocal most_together
        jobs, (plan, slots, pages), start, stop = queue.take(8)
        copy_rows(plan.rows, slots, pages, False, start, stop, never, 0)
        most_together = max(most_together, len(jobs))
        for job in jobs:
            job.chunks -= 1
            if not job.chunks:
                ended.append(job.done())

    for count in range(5):
        # The last ones may begin later, end sooner, or have other rows.
        keys = slice(rng.choice([0, 7]), rng.choice([96, 96, 90])) if count > 2 else slice(None)
        own_rows = rng.choice([rows, rows, 2]) if count > 2 else rows
        move, check = strided_get(blocks[keys], count % step, step, own_rows, rng)
        queue.join(Job("", move.size, check), move)
        for _ in range(rng.integers(3)):
            copy_one()
    while queue:
        copy_one()
    assert ended == [True] * 5 and most_together >= 3


def test_a_get_of_one_layer_does_not_wait_for_the_next(blocks):
    queue, (move, _) = Chunks(), strided_get(blocks, 0, 1, 2, np.random.default_rng(0))
    for row in move.plan.rows:
        layer = move._replace(plan=Plan(row[None], move.plan.size // 2))
        queue.join(Job("", layer.size, print), layer)
    assert len(queue) == 2 and len(queue.take(1).jobs) == 1


def test_a_cancelled_get_leaves_whole_the_one_that_it_has_joined(blocks):
    gate, rng = threading.Event(), np.random.default_rng(0)
    mover = CpuMover(2, on_start=gate.wait)
    gets = [strided_get(blocks, rank, 2, 4, rng) for rank in range(2)]

    async def scenario():
        tasks = [asyncio.create_task(mover.run([move], to_pool=False)) for move, _ in gets]
        await asyncio.sleep(0)
        tasks[0].cancel()
        gate.set()
        await asyncio.wait(tasks)
        return [task.cancelled() for task in tasks]

    assert asyncio.run(scenario()) == [True, False] and gets[1][1]()


@pytest.mark.skipif(not hasattr(asyncio.Task, "uncancel"), reason="new in Python 3.11")
def test_a_copy_whose_cancel_is_taken_back_does_not_pass_for_done():
    gate, (worker, pool) = threading.Event(), buffers(PAGE)
    mover = CpuMover(1, on_start=gate.wait)

    async def scenario():
        task = asyncio.create_task(mover.run([move_of(worker, pool)], to_pool=True))
        await asyncio.sleep(0)
        task.cancel()
        task.uncancel()
        gate.set()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(scenario()) and not pool.any()


def test_each_copy_thread_takes_one_turn_on_the_numa_nodes():
    def crew():
        return {thread for thread in threading.enumerate() if thread.name.startswith("layer-")}

    earlier, placed = crew(), []
    CpuMover(3, on_start=lambda: placed.append(threading.current_thread().name))
    wait_until(lambda: len(crew() - earlier) >= 3 and len(placed) >= 3)
    assert sorted(placed) == ["copy-0", "copy-1", "copy-2"]
