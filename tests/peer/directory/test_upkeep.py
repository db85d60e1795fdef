"""Hints follow the pool, and outlast whatever happens to the directory."""

import asyncio
import random
import struct

import numpy as np
import pytest

from kvd.peer.directory import hints
from tests.peer.directory.nodes import chain, in_fleet, small_model, until
from tests.peer.directory.relay import Relay
from tests.peer.directory.servers import Server

MODEL = small_model("upkeep")
KEYS = chain(300)


def records(server):
    """How many hints a single server holds."""
    keys = server.keys()
    return sum(len(bucket or b"") for bucket in server.client.mget([*keys, "none"])) // 18


async def every_block_is_found(reader, keys, source):
    for count in (1, len(keys)):
        await reader.finds(MODEL, keys[:count], source)
    for key in random.Random(0).sample(keys, 20):
        await reader.finds(MODEL, [key], source)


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
        names = source.store.pool.names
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
        await every_block_is_found(reader, KEYS, living)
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
        await every_block_is_found(reader, keys, successor)

    in_fleet(backend.url, scenario)


def test_one_wiped_primary_is_filled_again(valkey_cluster, quick_heartbeat):
    valkey_cluster.wipe()

    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        await source.put(MODEL, chain(3000))
        await fleet.settle(source)
        sizes = [server.client.dbsize() for server in valkey_cluster.servers]
        assert min(sizes) > 800
        spared = valkey_cluster.servers[0].client
        writes = spared.info("commandstats")["cmdstat_set"]["calls"]
        wiped = valkey_cluster.servers[1].client
        wiped.flushall()
        wiped.script_flush()
        await until(lambda: wiped.dbsize() == sizes[1], "the primary to fill")
        await every_block_is_found(reader, chain(3000), source)
        assert spared.info("commandstats")["cmdstat_set"]["calls"] == writes

    in_fleet(valkey_cluster.url, scenario)


def test_a_directory_that_comes_late_and_restarts_is_filled(quick_heartbeat):
    async def scenario(fleet):
        source, reader = await fleet.node(), await fleet.node()
        await source.put(MODEL, KEYS)
        assert await reader.locate(MODEL, KEYS) == []
        for _ in range(2):
            server.restart()
            await every_block_is_found(reader, KEYS, source)

    with Server(start=False) as server:
        in_fleet(server.url, scenario)


def test_a_directory_that_goes_back_to_a_snapshot_is_filled(server, quick_heartbeat):
    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        server.client.save()
        await source.put(MODEL, KEYS)
        await fleet.settle(source)
        server.restart()
        await every_block_is_found(reader, KEYS, source)

    in_fleet(server.url, scenario)


def test_a_wipe_is_noticed_even_if_the_first_reply_after_it_is_lost(server, quick_heartbeat):
    async def scenario(fleet):
        relay = await fleet.enter_async_context(Relay(server.port))
        (source,), (reader,) = await fleet.nodes(1, url=relay.url), await fleet.nodes(1, address="")
        await source.put(MODEL, KEYS)
        await fleet.settle(source)
        relay.lose_replies = True
        server.wipe()
        await until(server.keys, "a heartbeat")
        await source.put(MODEL, chain(5, "meanwhile"))
        relay.lose_replies = False
        await every_block_is_found(reader, KEYS, source)
        await reader.finds(MODEL, chain(5, "meanwhile"), source)

    in_fleet(server.url, scenario)


def test_a_hung_directory_holds_up_one_lookup(server, caplog):
    async def scenario(fleet):
        (source,), (reader,) = await fleet.nodes(1, timeout=0.3), await fleet.nodes(1, timeout=0.3)
        server.pause()
        await source.put(MODEL, KEYS)
        assert await reader.locate(MODEL, KEYS) == []
        with pytest.raises(StopIteration):  # the next one ends without waiting for anything
            reader.locate(MODEL, KEYS).send(None)
        server.resume()
        await reader.finds(MODEL, KEYS, source)

    in_fleet(server.url, scenario)
    assert "did not answer in time" in caplog.text


def test_foreign_data_under_the_directorys_keys_does_no_harm(server):
    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        await source.put(MODEL, KEYS)
        await fleet.settle(source)
        (roster,) = server.client.keys("*nodes")
        entries = server.client.hgetall(roster)
        for address in (b"unix:/tmp/kvd.sock", b"127.0.0.1:0", b"127.0.0.1:80\n", b"\xff:1", b""):
            entry = struct.pack("<I", 2**32 - 1) + bytes(12) + address
            server.client.hset(roster, mapping=dict.fromkeys(entries, entry))
            assert await reader.locate(MODEL, KEYS) in ([], [source.address])  # if it checked in
        for i, key in enumerate(set(server.keys()) - {roster}):
            server.client.delete(key)
            server.client.lpush(key, "x") if i % 2 else server.client.set(key, "x" * i)
        assert await reader.locate(MODEL, KEYS) == []
        successor = await fleet.node(store=source.store)
        await every_block_is_found(reader, KEYS, successor)

    in_fleet(server.url, scenario)


@pytest.mark.parametrize(
    "reply",
    [
        None,
        [],
        [1],
        [b"12345", b"127.0.0.1:1"],
        [struct.pack("<3H", 1, 0, 0), b"127.0.0.1:1"],
        [struct.pack("<3H", 0, 1, 0), b"127.0.0.1:1"],
    ],
)
def test_a_malformed_reply_is_refused(reply):
    class Answering:
        def deal(self, names):
            return [np.arange(1)]

        async def run(self, calls):
            return [reply]

    with pytest.raises(ValueError, match="malformed"):
        asyncio.run(hints.read_hints(Answering(), np.ones(1, np.uint64), ""))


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
