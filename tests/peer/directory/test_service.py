"""The directory is wiped, hangs, restarts or holds rubbish, and hits come back by themselves."""

import asyncio
import struct

import numpy as np
import pytest

from kvd.peer.directory import hints
from tests.peer.directory.nodes import chain, in_fleet, small_model, until
from tests.peer.directory.relay import Relay
from tests.peer.directory.servers import Server

MODEL = small_model("outages")
KEYS = chain(300)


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
        await reader.finds_each(MODEL, chain(3000), source)
        assert spared.info("commandstats")["cmdstat_set"]["calls"] == writes

    in_fleet(valkey_cluster.url, scenario)


def test_a_cluster_that_replaces_a_server_is_filled(server, valkey_cluster, quick_heartbeat):
    async def scenario(fleet):
        relay = await fleet.enter_async_context(Relay(server.port))
        (source,) = await fleet.nodes(1, url=relay.url)
        await source.put(MODEL, KEYS)
        await fleet.settle(source)
        relay.port = valkey_cluster.servers[0].port
        server.kill()
        (reader,) = await fleet.nodes(1, url=valkey_cluster.url, address="")
        await reader.finds_each(MODEL, KEYS, source)

    in_fleet(server.url, scenario)


def test_a_cluster_is_reached_again_without_the_server_in_the_url(valkey_cluster, monkeypatch):
    monkeypatch.setattr("kvd.peer.directory.service._PATIENCE_SECONDS", 0)

    async def scenario(fleet):
        async with Relay(valkey_cluster.servers[0].port) as relay:
            (source,) = await fleet.nodes(1, url=relay.url, timeout=1)
        valkey_cluster.servers[1].pause()
        try:
            await source.put(MODEL, KEYS)
            await until(lambda: not source.directory._up, "a time-out")
        finally:
            valkey_cluster.servers[1].resume()
        await source.put(MODEL, chain(5, "later"))
        (reader,) = await fleet.nodes(1, address="")
        await reader.finds(MODEL, chain(5, "later"), source)

    in_fleet(valkey_cluster.url, scenario)


def test_a_directory_that_comes_late_and_restarts_is_filled(quick_heartbeat):
    async def scenario(fleet):
        source, reader = await fleet.node(), await fleet.node()
        await source.put(MODEL, KEYS)
        assert await reader.locate(MODEL, KEYS) == []
        for _ in range(2):
            server.restart()
            await reader.finds_each(MODEL, KEYS, source)

    with Server(start=False) as server:
        in_fleet(server.url, scenario)


def test_a_directory_that_goes_back_to_a_snapshot_is_filled(server, quick_heartbeat):
    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        server.client.save()
        await source.put(MODEL, KEYS)
        await fleet.settle(source)
        server.restart()
        await reader.finds_each(MODEL, KEYS, source)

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
        await reader.finds_each(MODEL, KEYS, source)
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


def test_a_slow_directory_gets_small_batches(server, monkeypatch):
    monkeypatch.setattr("kvd.peer.directory.publisher._SLOW_SECONDS", 0)

    async def scenario(fleet):
        (source,) = await fleet.nodes(1)
        server.client.config_resetstat()
        await source.put(MODEL, chain(1024))
        await until(lambda: server.client.dbsize() > 1020, "the hints")
        assert server.client.info("commandstats")["cmdstat_evalsha"]["calls"] >= 4

    in_fleet(server.url, scenario)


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
        await reader.finds_each(MODEL, KEYS, successor)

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
