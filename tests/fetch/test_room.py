import asyncio
from contextlib import AsyncExitStack

import numpy as np

from kvd.fetch.availability import Availability
from kvd.fetch.room import Room
from kvd.geometry.shard import wants_of
from kvd.store import Leases, Pool, Store
from tests.disk.node import MIB, Prompt, in_loop


@in_loop
async def test_claims_that_are_worked_out_on_a_thread_know_of_each_other(monkeypatch):
    monkeypatch.setattr("kvd.system.turns.is_long", lambda sizes: True)
    room = Room(Leases(Store(Pool(2 * MIB)), MIB))

    async def claim(prompt):
        every = np.ones(prompt.count, np.bool_)
        found = {prompt.space: Availability(every, ~every, every, every.astype(np.int32))}
        is_shared, wants = room.is_shared(""), wants_of(prompt.model, ())
        return is_shared, await stack.enter_async_context(room.claim(wants, prompt.keys, found))

    async with AsyncExitStack() as stack:
        claims = await asyncio.gather(claim(Prompt("a", 100)), claim(Prompt("b", 100)))
    assert claims == [(False, 100), (True, 28)]
    assert not room.is_shared("")
