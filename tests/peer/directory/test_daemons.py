"""Pulls without a ticket, between real daemons."""

import re
from contextlib import ExitStack

import pytest

import kvd
from kvd.client.lease import explanation_of
from tests import oracle
from tests.daemon.helpers import run_kvd
from tests.daemons import wait_until
from tests.peer.directory.daemons import KV, SHAPE, launch, pulled, wait_for_pull
from tests.peer.directory.servers import Server


def put_blocks(daemon, worker, keys, start, stop):
    pages = worker.pick_pages(KV.shape[2])
    worker.fill(KV, pages)
    with worker.attach(daemon.client) as cache:
        cache.put(keys[start:stop], pages[start:stop]).result(60)


@pytest.fixture(scope="module")
def trio(valkey_cluster):
    with ExitStack() as stack:
        daemons = launch(stack, valkey_cluster.url, {}, {}, {})
        yield daemons
        assert not any("Traceback" in daemon.log for daemon in daemons)


def test_a_pull_tells_which_blocks_came_from_a_peer(trio, name):
    source, _, reader = trio
    model = kvd.Model(name, block_tokens=16, **SHAPE)
    keys = model.keys(range(4 * 16))
    put_blocks(reader, oracle.Worker(model), keys, 0, 3)
    put_blocks(source, oracle.Worker(model), keys, 0, 4)

    before = reader.status().peers.pulled_bytes

    def tiers():
        with reader.client.pull(model, keys).result(60) as lease:
            return lease.count == 4 and [explanation_of(lease).tiers]

    assert wait_until(tiers) == [b"\0\0\0\2"]
    peers = reader.status().peers
    assert (peers.address, peers.directory) == (reader.flags["peer_listen"], "up")
    address, block = source.flags["peer_listen"], 4 * 2 * 16 * 4 * 8 * 4
    assert peers.pulled_bytes[address] - before.get(address, 0) == block
    assert re.search(f"^{address} +\\d", run_kvd("status", "--socket", reader.socket).stdout, re.M)


def test_a_head_and_a_tail_come_from_two_nodes(trio, name):
    head, tail, reader = trio
    model = kvd.Model(name, block_tokens=16, **SHAPE)
    keys = model.keys(range(10 * 16))
    put_blocks(head, oracle.Worker(model), keys, 0, 3)
    put_blocks(tail, oracle.Worker(model, "KBHND"), keys, 3, 8)
    wait_for_pull(reader, model, keys, 8)
    assert oracle.all_read(reader.client, oracle.deployment(model, tp=2), KV)

    # What the reader pulled, it serves in turn. The others' hints may not be withdrawn yet.
    head.clear()
    tail.clear()
    wait_for_pull(head, model, keys, 8)
    assert oracle.all_read(head.client, oracle.deployment(model, dcp=2), KV)


def test_the_parts_of_a_block_come_from_two_nodes(trio, name):
    *stages, reader = trio
    model = kvd.Model(name, block_tokens=16, **SHAPE)
    for daemon, layers in zip(stages, ([0], [1, 2, 3]), strict=True):
        keys = oracle.put_all(daemon.client, oracle.deployment(model, 2, [layers]), KV)
    wait_for_pull(reader, model, keys, 8, shard=kvd.Shard(tp=(1, 4)))
    assert reader.client.lookup(model, keys) == 0
    wait_for_pull(reader, model, keys, 8)
    assert oracle.all_read(reader.client, oracle.deployment(model, tp=4), KV)


def test_a_window_ends_the_hit_where_its_blocks_are(trio, name):
    full, window, reader = trio
    groups = {"full": kvd.Group(**SHAPE), "window": kvd.Group(window=32, **SHAPE)}
    model = kvd.Model(name, block_tokens=16, groups=groups)
    keys = model.keys(range(8 * 16))
    put_blocks(full, oracle.Worker(model, group="full"), keys, 0, 8)
    put_blocks(window, oracle.Worker(model, group="window"), keys, 4, 6)
    wait_for_pull(reader, model, keys, 6)
    worker = oracle.Worker(model, group="window")
    with worker.attach(reader.client) as cache:
        cache.get(keys[4:6], [7, 2]).result(60)
    assert worker.holds(KV[:, :, 64:96], [7, 2])


def test_a_stale_hint_costs_a_miss(trio, name):
    source, _, reader = trio
    model = kvd.Model(name, block_tokens=16, **SHAPE)
    keys = oracle.put_all(source.client, [oracle.Worker(model)], KV)
    wait_for_pull(reader, model, keys[:2], 2)
    source.clear()
    assert pulled(reader, model, keys) == 2


def test_the_daemon_outlasts_its_directory_and_its_peers(tmp_path, name):
    model = kvd.Model(name, block_tokens=16, **SHAPE)
    with Server(start=False) as server, ExitStack() as stack:
        reading = {"peer_listen": None, "directory_timeout": 1}
        source, reader = launch(stack, server.url, {"pool_file": tmp_path / "pool"}, reading)
        keys = oracle.put_all(source.client, [oracle.Worker(model)], KV)
        assert (pulled(source, model, keys), pulled(reader, model, keys)) == (8, 0)
        assert reader.metric("kvd_directory_up") == 0
        assert reader.metric("kvd_directory_lookups_total", result="skipped") == 1
        server.start()
        wait_for_pull(reader, model, keys[:2], 2)
        assert reader.metric("kvd_directory_up") == 1
        assert source.metric("kvd_directory_hints_total", op="add") >= 8

        source.kill()
        assert pulled(reader, model, keys) == 2
        server.wipe()
        source.start()
        wait_for_pull(reader, model, keys, 8)
        assert oracle.all_read(reader.client, [oracle.Worker(model)], KV)

        server.pause()
        other = oracle.put_all(reader.client, [oracle.Worker(model)], KV, b"other")
        assert pulled(reader, model, [*other, b"unknown"]) == 8
        assert (source.stop(), reader.stop()) == (0, 0)
        assert "Traceback" not in source.log + reader.log, source.log + reader.log
