"""Puts of further layers: what the short way stores, and what it leaves to an ordinary put."""

import asyncio
import struct
import threading

import numpy as np
import pytest

import kvd
from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.workers.layer_puts import LayerPuts
from kvd.daemon.workers.transfers import Endpoint
from kvd.geometry.layout import dense_tensor, layout_of
from kvd.geometry.model import space_of
from kvd.geometry.request import request_of
from tests.daemon.pools import MODELS, OpenPool, keys_of, words_of

MODEL, NUMBERS = MODELS[2], [1, 2, 3]
SPACE = space_of(MODEL, None)


class Rig:
    """A worker that has put layer 0 of three blocks. The crew's threads wait for `gate`."""

    def __init__(self, path):
        self.gate, self.has_left = threading.Event(), False
        self.pool = OpenPool(path / "pool", 1 << 20, CpuMover(1))
        self.words, mover = words_of(MODEL, NUMBERS), CpuMover(2, self.gate.wait)
        tensor = dense_tensor(self.words.ctypes.data, [*self.words.shape, 1], 8)
        layout = layout_of(SPACE, kvd.Shard(), "BLDN", [[tensor]])
        worker = Endpoint(layout, mover, "shared", None, lambda: self.has_left)
        self.puts = LayerPuts(self.pool.transfers, worker, mover)
        self.request = request_of(layout, 3, np.arange(3), [0], None, True)

    def start(self, *layers):
        """A future of whether they were stored, or None."""
        done = asyncio.Future()
        packed = struct.pack(f"<{len(layers)}I", *layers)
        return done if self.puts.start(packed, done.set_result) else None

    async def served(self):
        return (await self.pool.served(MODEL, NUMBERS)).tolist()


@pytest.fixture
def run(tmp_path):
    async def with_rig(test):
        rig = Rig(tmp_path)
        await rig.pool.put(MODEL, NUMBERS, [0])
        rig.puts.follow(keys_of(NUMBERS), rig.request)
        try:
            await asyncio.wait_for(test(rig), 60)
        finally:
            rig.gate.set()
            await rig.puts.close()
        rig.pool.check_books()
        assert not rig.pool.store._index.tables.blocks["pins"][:9].any()
        rig.pool.close()

    return lambda test: asyncio.run(with_rig(test))


@pytest.mark.parametrize("leaves", [False, True])
def test_a_layer_is_served_once_it_is_copied_and_only_if_its_worker_stayed(run, leaves):
    async def test(rig):
        done = rig.start(1)
        assert await rig.served() == [[True, False]] * 3
        rig.has_left = leaves
        rig.gate.set()
        assert await done is not leaves
        assert await rig.served() == [[True, not leaves]] * 3

    run(test)


@pytest.mark.parametrize("layers", [[0], [0, 1], [2], [2**32 - 1]])
def test_layers_that_are_stored_or_not_attached_need_an_ordinary_put(run, layers):
    async def test(rig):
        assert rig.start(*layers) is None

    run(test)


@pytest.mark.parametrize("numbers", [[1, 2, 2], [1, 2, 4]])
def test_so_do_keys_that_stand_twice_or_have_no_piece(run, numbers):
    async def test(rig):
        rig.puts.follow(keys_of(numbers), rig.request)
        assert rig.start(1) is None

    run(test)


def test_a_block_that_is_removed_during_the_copy_stays_away(run):
    async def test(rig):
        done = rig.start(1)
        await rig.pool.store.remove([SPACE], keys_of([2]))
        rig.gate.set()
        assert await done
        assert await rig.served() == [[True, True], [False, False], [True, True]]

    run(test)


def test_a_replica_waits_for_the_copy_and_takes_over_if_that_is_void(run):
    async def test(rig):
        rig.words[:] = 0
        done = rig.start(1)
        replica = asyncio.create_task(rig.pool.put(MODEL, NUMBERS, [1]))
        assert not (await asyncio.wait([replica], timeout=0.05))[0]
        rig.has_left = True
        rig.gate.set()
        await asyncio.gather(done, replica)
        assert await rig.served() == [[True, True]] * 3

    run(test)


def test_a_layer_that_a_replica_is_writing_needs_an_ordinary_put(run):
    async def test(rig):
        async with rig.pool.transfers._writers.write(SPACE, keys_of([3]), [SPACE.whole]):
            assert rig.start(1) is None

    run(test)


def test_the_slots_are_not_evicted_during_the_copy_and_a_close_waits_for_it(run):
    async def test(rig):
        done = rig.start(1)
        closing = asyncio.create_task(rig.puts.close())
        for first in range(10, 500, 10):
            await rig.pool.put(MODEL, range(first, first + 10))
        assert rig.pool.store.evictions and not closing.done()
        rig.gate.set()
        await closing
        assert done.result() and await rig.served() == [[True, True]] * 3
        await rig.pool.served(MODEL, range(10, 500))

    run(test)


def test_an_intricate_layout_is_not_planned_on_the_event_loop(run, monkeypatch):
    async def test(rig):
        model = kvd.Model("deep", block_tokens=512, layers=2, kv_heads=1, head_dim=1, dtype="int64")
        tensor = dense_tensor(4096, [512, 2, 2, 1, 1], 8)  # a page for each token
        layout = layout_of(space_of(model, None), kvd.Shard(), "BLKND", [[tensor]])
        mover, planned = rig.pool.mover, []
        rig.puts = LayerPuts(rig.pool.transfers, Endpoint(layout, mover, "shared"), mover)
        rig.puts.follow(keys_of([1]), request_of(layout, 1, np.arange(512), [0], None, True))
        monkeypatch.setattr("kvd.daemon.workers.layer_puts.plan_of", lambda *a: planned.append(a))
        assert rig.start(1) is None and not planned

    run(test)
