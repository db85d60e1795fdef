"""Pulls of so many small blocks that two rounds run at a time."""

import asyncio
import ctypes

import numpy as np
import pytest

import kvd
from kvd.fetch.fetcher import Fetcher
from kvd.fetch.inventory import Holding, Inventory
from kvd.fetch.pull import Pull
from kvd.fetch.source import Source
from kvd.geometry.piece import Frame, Piece
from kvd.geometry.shard import wants_of
from kvd.store import Pool, Store, Writers, pack_keys

MODEL = kvd.Model("small", block_tokens=8, layers=1, kv_heads=1, head_dim=64, dtype="int32")
BLOCK_BYTES, ROUND = 4096, 4096
KEYS = pack_keys([n.to_bytes(4, "little") for n in range(3 * ROUND + 5)])
WANTS = wants_of(MODEL, ())


class Gated(Source):
    """Has every block. Each `fill` waits in `fills` for the test to end it."""

    name = "gated"

    def __init__(self):
        self.fills, self.fenced = asyncio.Queue(), asyncio.Event()

    async def offer(self, query, report):
        (space,) = query.spaces
        piece = Piece(Frame(space, space.whole, "HND"), space.whole.layers, 8)
        report({space: Inventory([Holding((piece,))], np.zeros(len(KEYS), np.uint32))})
        await asyncio.Future()

    async def fill(self, copies):
        self.fills.put_nowait(end := asyncio.Future())
        await end
        for copy in copies:
            for address in copy.addresses.tolist():
                ctypes.memset(address, 1, BLOCK_BYTES)
        return ()

    async def fence(self):
        await self.fenced.wait()


async def pull(store, source):
    async with Pull(store, MODEL, WANTS, KEYS, [source]) as pulling:
        await pulling.wait_for_all_offers()
        await pulling.fetch(Fetcher(store, Writers(store), max_pulls=8))


def test_a_round_is_reserved_while_the_last_travels_and_a_failure_quarantines_both():
    async def scenario():
        store, source = Store(Pool(64 << 20)), Gated()
        pulling = asyncio.create_task(pull(store, source))
        first, second = await source.fills.get(), await source.fills.get()
        assert store.usage().reserved == 2 * ROUND * BLOCK_BYTES
        first.set_result(None)
        await source.fills.get()
        second.set_exception(kvd.PullFailed("it broke"))
        with pytest.raises(kvd.PullFailed, match="it broke"):
            await pulling
        usage = store.usage()
        assert await store.prefix_length(WANTS, KEYS) == ROUND
        assert (usage.reserved, usage.quarantined) == (0, 2 * ROUND * BLOCK_BYTES)
        source.fenced.set()
        while store.usage().quarantined:
            await asyncio.sleep(0)

    asyncio.run(asyncio.wait_for(scenario(), 200))


def test_in_a_full_pool_the_first_blocks_get_the_room():
    async def scenario():
        store, source = Store(Pool(20 << 20)), Gated()
        fits = store.usage().capacity // BLOCK_BYTES
        others = kvd.Model("o", block_tokens=8, layers=1, kv_heads=1, head_dim=64, dtype="int32")

        async def let_through():
            while True:
                (await source.fills.get()).set_result(None)

        gate = asyncio.create_task(let_through())
        for model in others, MODEL:  # the second must evict, which it does in turns
            async with Pull(store, model, wants_of(model, ()), KEYS, [source]) as pulling:
                await pulling.wait_for_all_offers()
                with pytest.raises(kvd.PoolFull):
                    await pulling.fetch(Fetcher(store, Writers(store), max_pulls=8))
        gate.cancel()
        assert ROUND < fits == await store.prefix_length(WANTS, KEYS)

    asyncio.run(asyncio.wait_for(scenario(), 200))
