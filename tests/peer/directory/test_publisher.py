"""Hints follow the pool, and end with their node."""

import asyncio
import random

from kvd.geometry.model import space_of
from kvd.store import pack_keys
from tests.peer.directory.nodes import chain, in_fleet, small_model, until

MODEL = small_model("upkeep")
KEYS = chain(300)


def records(server):
    """How many hints a single server holds."""
    keys = server.keys()
    return sum(len(bucket or b"") for bucket in server.client.mget([*keys, "none"])) // 18


def test_evicted_and_cleared_blocks_are_withdrawn(server):
    async def scenario(fleet):
        source, reader = await fleet.nodes(2, blocks=300)
        await source.put(MODEL, KEYS)
        await reader.finds(MODEL, KEYS, source)
        await source.put(MODEL, chain(300, "next"))
        await reader.finds(MODEL, chain(300, "next"), source)
        await reader.finds(MODEL, KEYS)
        assert records(server) == 300
        await source.store.clear(None)
        await until(lambda: records(server) == 0, "the hints to go")

    in_fleet(server.url, scenario)


def test_a_removed_block_is_withdrawn_without_waiting_for_a_renewal(server, monkeypatch):
    monkeypatch.setattr("kvd.peer.directory.ledger.Ledger.tick", lambda *_: None)

    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        await source.put(MODEL, KEYS)
        await until(lambda: records(server) == 300, "the hints")
        await source.store.remove([space_of(MODEL, None)], pack_keys(KEYS[:100]))
        await until(lambda: records(server) == 200, "the hints to go")
        await reader.finds(MODEL, KEYS[:100])
        await reader.finds(MODEL, KEYS[100:], source)

    in_fleet(server.url, scenario)


def test_hints_match_the_pool_after_churn(server):
    """A block that is evicted and put again in another row must keep its hint."""

    async def scenario(fleet):
        source, reader = await fleet.nodes(2, blocks=600)
        rng, keys = random.Random(1), chain(1000)
        for _ in range(8):
            for _ in range(4):
                await source.put(MODEL, rng.sample(keys, 200))
            await asyncio.sleep(rng.choice([0, 0.06]))
        await fleet.settle(source)
        names = source.store._index.tables.names
        stored = {row["key"].tobytes().rstrip(b"\0") for row in names[:2000] if row["space"]}
        assert len(stored) == 600
        await until(lambda: records(server) == 600, "a hint for each block")
        assert {key for key in keys if await reader.locate(MODEL, [key])} == stored & set(keys)

    in_fleet(server.url, scenario)


def test_a_living_node_stays_and_a_dead_one_leaves_nothing(server):
    async def scenario(fleet):
        living, dead = await fleet.nodes(2, ttl=2)
        (reader,) = await fleet.nodes(1, address="")
        await living.put(MODEL, KEYS)
        await dead.put(MODEL, KEYS + chain(5, "more"))
        await reader.finds(MODEL, KEYS, living, dead)
        assert all(0 <= server.client.ttl(key) <= 2 for key in server.client.keys("*"))
        await dead.die()
        await until(lambda: records(server) == len(KEYS), "the dead node's hints to go")
        await reader.finds_each(MODEL, KEYS, living)
        await living.die()
        await until(lambda: not server.keys(), "an empty directory")

    in_fleet(server.url, scenario)


def test_a_silent_node_is_not_offered_though_its_hints_last(server, monkeypatch):
    monkeypatch.setattr("kvd.peer.directory.publisher._LEASE_SECONDS", 1)

    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        await source.put(MODEL, KEYS)
        await reader.finds(MODEL, KEYS, source)
        await source.die()
        await reader.finds(MODEL, KEYS)
        assert records(server) == len(KEYS)

    in_fleet(server.url, scenario)


def test_a_node_that_stops_is_gone_at_once_and_its_successor_publishes_the_pool(backend):
    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        keys = chain(3000)
        await source.put(MODEL, keys)
        await reader.finds(MODEL, keys, source)
        await source.directory.stop()
        assert await reader.locate(MODEL, keys) == []
        successor = await fleet.node(store=source.store, address=source.address)
        await reader.finds_each(MODEL, keys, successor)

    in_fleet(backend.url, scenario)


def test_the_directory_holds_neither_keys_nor_names(server):
    async def scenario(fleet):
        (source,), keys = await fleet.nodes(1), MODEL.keys(range(400))
        await source.put(MODEL, keys)
        await fleet.settle(source)
        names = server.keys()
        assert len(names) > 90 and all(name.startswith(b"kvd:1:") for name in names)
        held = b"".join(names + [v for v in server.client.mget(names) if v])
        assert b"upkeep" not in held
        for key in keys:
            assert not any(key[i : i + 6] in held for i in range(27))
            assert key[:6].hex().encode() not in held

    in_fleet(server.url, scenario)


def test_hints_match_the_pool_after_events_were_lost(server, monkeypatch):
    monkeypatch.setattr("kvd.store.index.tables.RING_EVENTS", 64)

    async def scenario(fleet):
        source, reader = await fleet.nodes(2, blocks=300)
        for keys in (KEYS, chain(300, "next")):
            await source.put(MODEL, keys)
            await fleet.settle(source)
            await reader.finds_each(MODEL, keys[:250], source)
        await reader.finds(MODEL, KEYS)
        await source.store.clear(None)
        await until(lambda: records(server) == 0, "the hints to go")

    in_fleet(server.url, scenario)
