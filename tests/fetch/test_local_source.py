"""A source on this node: it comes first, and when it hangs it costs only its hits."""

import asyncio

import torch

from kvd.daemon.workers.transfers import Endpoint, Transfers
from kvd.fetch.pull import Pull
from kvd.fetch.removal import Removal
from kvd.geometry.layout import dense_tensor, layout_of
from kvd.geometry.model import space_of
from kvd.geometry.request import request_of
from kvd.geometry.shard import wants_of
from tests import oracle
from tests.fetch.memory_source import MemorySource
from tests.fetch.test_pull import BLOCK_BYTES, KEYS, KV, MODEL, TOKEN_BYTES, Node, mover, run  # noqa: F401

SPACE, WANTS = space_of(MODEL, None), wants_of(MODEL, ())


class Local(MemorySource):
    is_local = True


async def put(node, blocks):
    worker = oracle.Worker(MODEL)
    pages = worker.pick_pages(40)
    worker.fill(KV[:, :, :40], pages)
    tensors = [[dense_tensor(t.data_ptr(), list(t.shape), 4)] for t in worker.tensors]
    layout = layout_of(SPACE, worker.shard, worker.layout, tensors)
    request = request_of(layout, len(blocks), torch.tensor(pages)[blocks].numpy(), None, None, True)
    transfers = Transfers(node.store, node.writers, "HND")
    await transfers.put(Endpoint(layout, node.mover, "inline"), KEYS[blocks], request)


def test_it_gives_all_that_it_can_though_another_has_larger_pieces(run):  # noqa: F811
    @run
    async def scenario(node):
        far, near = MemorySource("far", KV, range(6)), Local("near", KV, range(6), heads=[1])
        assert await node.pull(far, near) == 6
        assert await node.serves(oracle.deployment(MODEL, tp=2))
        assert (near.written, far.written) == (45 * TOKEN_BYTES // 4, 45 * TOKEN_BYTES * 3 // 4)


def test_a_put_overtakes_a_read_that_hangs_and_no_block_is_stored_twice(run):  # noqa: F811
    @run
    async def scenario(node):
        hung = Local("hung", KV, range(5))
        hung.may_fill.clear()
        pull = asyncio.create_task(node.pull(hung))
        await hung.filling.wait()
        await put(node, [0, 1, 3])
        assert await node.serves([oracle.Worker(MODEL)], tokens=16)
        hung.may_fill.set()
        assert await pull == 5
        assert await node.serves([oracle.Worker(MODEL)], tokens=40)
        usage = node.store.usage()
        assert (usage.stored, usage.reserved) == (5 * BLOCK_BYTES, 0)


def test_reads_that_hang_keep_an_eighth_of_the_pool(run):  # noqa: F811
    @run
    async def scenario(node):
        node = Node(node.mover, 16 * BLOCK_BYTES)
        sources = [Local("hung", KV, range(6)) for _ in range(6)]

        async def pull(source, keys):
            async with Pull(node.store, MODEL, WANTS, keys, [source]) as one:
                await one.wait_for_all_offers()
                await one.fetch(node.fetcher)

        for source in sources:
            source.may_fill.clear()
        pulls = [asyncio.create_task(pull(s, KEYS ^ i)) for i, s in enumerate(sources)]
        for _ in range(200):
            await asyncio.sleep(0)
        assert node.store.usage().reserved == 2 * BLOCK_BYTES
        for source in sources:
            source.may_fill.set()
        await asyncio.gather(*pulls, return_exceptions=True)


def test_a_pull_in_flight_brings_back_nothing_that_is_removed(run):  # noqa: F811
    @run
    async def scenario(node):
        node = Node(node.mover, 16 * BLOCK_BYTES)  # one block in a round
        source = Local("slow", KV, range(6))
        source.may_fill.clear()
        async with Pull(node.store, MODEL, WANTS, KEYS, [source]) as pull:
            await pull.wait_for_all_offers()
            fetching = asyncio.create_task(pull.fetch(node.fetcher))
            await source.filling.wait()
            pull.leave_out(Removal("another model"))
            pull.leave_out(Removal(spaces=frozenset([SPACE]), keys=KEYS[[0, 4]]))
            await node.store.remove([SPACE], KEYS[[0, 4]])
            source.may_fill.set()
            await fetching
        assert node.store.find(SPACE, KEYS).nonzero()[0].tolist() == [1, 2, 3, 5]
