"""A long put's books wait for a short get, but not for a long one, nor for ever."""

import asyncio

import pytest

from kvd.store import short_gets


@pytest.mark.parametrize(
    ("size", "patience", "waits"), [(1 << 20, 600, True), (1 << 30, 600, False), (1, 0.001, False)]
)
def test_a_step_waits_for_a_short_get(monkeypatch, size, patience, waits):
    async def check():
        gets = short_gets.ShortGets()
        with gets.copying(size):
            step = asyncio.create_task(gets.stand_back())
            await asyncio.wait([step], timeout=0.05 if waits else 60)
            assert step.done() is not waits
        await asyncio.wait_for(step, 60)

    monkeypatch.setattr(short_gets, "_MOST_SECONDS", patience)
    asyncio.run(check())
