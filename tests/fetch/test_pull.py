"""Pulls into a real store, from sources that have only the interface in common with a node."""

import asyncio

import numpy as np
import pytest
import torch

import kvd
from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.workers.transfers import Endpoint, Transfers
from kvd.fetch.fetcher import Fetcher
from kvd.fetch.pull import Pull
from kvd.fetch.source import TimedOut
from kvd.geometry.layout import dense_tensor, layout_of
from kvd.geometry.model import space_of
from kvd.geometry.request import request_of
from kvd.geometry.shard import wants_of
from kvd.store import Pool, Store, Writers, pack_keys
from tests import oracle
from tests.fetch.memory_source import MemorySource

MODEL = kvd.Model("pulled", block_tokens=8, layers=2, kv_heads=4, head_dim=16, dtype=torch.int32)
KV = oracle.whole_kv(2, 45, 4, 16)  # five blocks and a short one
KEYS = pack_keys(MODEL.keys(range(45), partial=True))
TOKEN_BYTES = KV[:, :, 0].nbytes
BLOCK_BYTES = 8 * TOKEN_BYTES


class Node:
    """A store and its fetcher."""

    def __init__(self, mover, capacity=1 << 20):
        self.store, self.mover = Store(Pool(capacity)), mover
        self.writers = Writers(self.store)
        self.fetcher = Fetcher(self.store, self.writers, max_pulls=8)

    async def pull(self, *sources, shards=()):
        """Returns how many blocks are then here."""
        wants = wants_of(MODEL, shards)
        async with Pull(self.store, MODEL, wants, KEYS, sources) as pull:
            await pull.wait_for_all_offers()
            await pull.fetch(self.fetcher)
        return await self.store.prefix_length(wants, KEYS)

    async def serves(self, workers, tokens=45):
        """Whether a get gives each worker its part of the first tokens, as the oracle cuts it."""
        for worker in workers:
            tensors = [[dense_tensor(t.data_ptr(), list(t.shape), 4)] for t in worker.tensors]
            layout = layout_of(space_of(MODEL, None), worker.shard, worker.layout, tensors)
            keys, pages = KEYS[: -(-tokens // 8)], worker.pick_pages(tokens)
            pages_array = torch.tensor(pages).numpy()
            request = request_of(layout, len(keys), pages_array, None, tokens % 8 or None, False)
            transfers = Transfers(self.store, self.writers, "HND")
            await transfers.get(Endpoint(layout, self.mover, "inline"), keys, request)
            if not worker.holds(KV[:, :, :tokens], pages):
                return False
        return True


@pytest.fixture(scope="module")
def mover():
    return CpuMover(1)


@pytest.fixture
def run(mover):
    async def with_node(scenario):
        await asyncio.wait_for(scenario(Node(mover)), 200)

    return lambda scenario: asyncio.run(with_node(scenario))


def test_one_prefix_comes_from_the_pool_and_from_each_source_the_nearest_first(run):
    @run
    async def scenario(node):
        assert await node.pull(MemorySource("earlier", KV, [0])) == 1
        near = MemorySource("near", KV, [0, 1, 2])
        left = MemorySource("left", KV, range(6), heads=[0, 1], order="NHD")
        right = MemorySource("right", KV, range(6), heads=[2, 3])
        assert await node.pull(near, left, right) == 6
        assert await node.serves(oracle.deployment(MODEL, tp=4, dcp=2, layout="BHKND"))
        assert near.written == 2 * BLOCK_BYTES
        assert left.written == right.written == (45 - 24) * TOKEN_BYTES // 2


def test_only_the_wanted_shard_is_asked_for(run):
    @run
    async def scenario(node):
        worker = oracle.Worker(MODEL, shard=kvd.Shard(tp=(1, 2), layers=[1]))
        first, second = MemorySource("first", KV, range(6)), MemorySource("second", KV, range(6))
        assert await node.pull(first, second, shards=(worker.shard,)) == 6
        assert await node.serves([worker])
        assert (first.written, second.written) == (45 * TOKEN_BYTES // 4, 0)


def test_a_damaged_block_ends_the_prefix_unless_another_source_has_it(run):
    @run
    async def scenario(node):
        near, far = MemorySource("near", KV, range(6)), MemorySource("far", KV, [1])
        near.damaged = {1, 4}
        assert await node.pull(near, far) == 4
        assert await node.serves([oracle.Worker(MODEL)], tokens=32)
        usage = node.store.usage()
        assert (usage.stored, usage.reserved, usage.quarantined) == (4 * BLOCK_BYTES, 0, 0)


@pytest.mark.parametrize("end", ["fails", "is cancelled"])
def test_slots_stay_in_quarantine_until_every_source_is_fenced(run, end):
    @run
    async def scenario(node):
        one, other = MemorySource("one", KV, [0]), MemorySource("other", KV, [1])
        one.may_fill.clear()
        other.may_fill.clear()
        pull = asyncio.create_task(node.pull(one, other))
        await other.filling.wait()
        if end == "fails":
            one.error = TimedOut("it hangs")
            one.may_fill.set()
        else:
            pull.cancel()
        with pytest.raises(kvd.PullFailed if end == "fails" else asyncio.CancelledError) as raised:
            await pull
        assert raised.type is not TimedOut, "the service knows only the public errors"

        one.fenced.set()
        await asyncio.sleep(0.01)
        usage = node.store.usage()
        assert (usage.stored, usage.reserved, usage.quarantined) == (0, 0, 2 * BLOCK_BYTES)
        other.fenced.set()
        while node.store.usage().quarantined:
            await asyncio.sleep(0)
        assert node.store.usage().free == usage.capacity


def test_a_pull_can_go_on_without_a_source_that_is_silent(run):
    class Silent(MemorySource):
        async def offer(self, query, report):
            await asyncio.Future()

    @run
    async def scenario(node):
        silent, other = Silent("silent", KV, range(6)), MemorySource("other", KV, range(3))
        async with Pull(node.store, MODEL, wants_of(MODEL, ()), KEYS, [silent, other]) as pull:
            await pull.wait_for_some_offers(0.01)
            await pull.fetch(node.fetcher)
        assert isinstance(pull.failure_of(silent), TimedOut) and not pull.failure_of(other)
        assert pull.moved == {other: 3 * BLOCK_BYTES}
        assert await node.serves([oracle.Worker(MODEL)], tokens=24)


def test_a_damaged_block_stays_out_of_later_offers(run):
    class Repeats(MemorySource):
        async def offer(self, query, report):
            def keep(offered):
                self.repeat = lambda: report(offered)
                self.repeat()

            await super().offer(query, keep)

        async def fill(self, copies):
            assert self.written < 12 * BLOCK_BYTES, "the pull goes round in circles"
            asyncio.get_running_loop().call_soon(self.repeat)
            return await super().fill(copies)

    @run
    async def scenario(node):
        source = Repeats("repeats", KV, range(6))
        source.damaged = {3}
        assert await node.pull(source) == 3


def test_a_pull_can_go_on_without_a_source_that_fails_in_mid_transfer(run):
    @run
    async def scenario(node):
        near, far = MemorySource("near", KV, range(6)), MemorySource("far", KV, range(6))
        near.error = kvd.PullFailed("it broke")
        async with Pull(node.store, MODEL, wants_of(MODEL, ()), KEYS, [near, far]) as pull:
            await pull.wait_for_some_offers(60)
            await pull.fetch(node.fetcher)
        assert pull.failure_of(near) and await node.serves([oracle.Worker(MODEL)])
        assert node.store.usage().quarantined == 6 * BLOCK_BYTES


@pytest.mark.parametrize("others", [0, 5000])
def test_a_commit_or_a_removal_wakes_only_those_who_watch_its_rows(run, others):
    @run
    async def scenario(node):
        store, space, changed = node.store, space_of(MODEL, None), [asyncio.Event() for _ in "ab"]
        with (
            store.hold_or_create(space, KEYS) as hold,
            store.watching(np.append(100 + np.arange(others), hold.rows[0]), changed[0]),
            store.watching(np.append(100 + np.arange(others), hold.rows[3]), changed[1]),
        ):
            await node.pull(MemorySource("first", KV, [0, 1]))
            await changed[0].wait()
            changed[0].clear()
            await store.remove([space], KEYS[:1])
            await changed[0].wait()
            assert not changed[1].is_set()
