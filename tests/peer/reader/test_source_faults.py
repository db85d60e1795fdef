"""The source fails in the middle of a transfer."""

import time

import pytest

import kvd
from tests.daemons import wait_until
from tests.peer.network import network, seconds_to_fail
from tests.peer.nodes import Blocks

TIMEOUT = 2


@pytest.fixture(scope="module")
def hosts():
    with network(TIMEOUT) as made:
        yield made


@pytest.fixture
def net(hosts):
    yield hosts
    hosts.recover()


def test_killed_and_restarted_at_the_same_address(net):
    blocks, ticket, pull = net.start_pull()
    net.source.kill()
    assert seconds_to_fail(pull) < 10
    assert net.reader.client.lookup(blocks.model, blocks.keys) == 0
    assert net.works(net.other, net.reader)
    net.source.start()
    net.source.put(blocks)
    with pytest.raises(kvd.PullFailed, match="lease has ended"):
        net.reader.pull(blocks, ticket).result(60)


@pytest.mark.parametrize("kib", [256, 32], ids=["NIXL", "direct"])
def test_paused_and_resumed_when_the_slots_have_new_owners(net, kib):
    blocks, ticket, pull = net.start_pull(Blocks((24 << 10) // kib, kib))
    net.source.pause()
    try:
        assert net.reader.client.lookup(blocks.model, blocks.keys) == 0
        assert net.works(net.other, net.reader)
        assert seconds_to_fail(pull) < 10
        net.reader.wait_empty()
        next_owners = Blocks(128, kib=256)
        net.reader.put(next_owners)
        net.speed_up()
    finally:
        net.source.resume()
    net.source.client.release(ticket)
    net.source.wait_empty()
    assert net.reader.has(next_owners)


def test_a_wait_for_pending_blocks_has_no_deadline_but_notices_a_pause(net):
    blocks = Blocks(2)
    with net.source.client.lease(blocks.model, blocks.keys, pending=True) as lease:
        pull = net.reader.pull(blocks, lease.ticket)
        time.sleep(1.25 * TIMEOUT)
        assert not pull.done()
        net.source.pause()
        try:
            assert seconds_to_fail(pull) < 10
        finally:
            net.source.resume()


def test_failed_pulls_leave_no_connection_open(net):
    assert net.works(net.source, net.reader)
    blocks, connected = Blocks(2), net.reader.descriptors
    with net.source.client.lease(blocks.model, blocks.keys, pending=True) as lease:
        pull = net.reader.pull(blocks, lease.ticket)
        net.source.pause()
        try:
            assert seconds_to_fail(pull) < 10
        finally:
            net.source.resume()
    wait_until(lambda: net.reader.descriptors < connected, "the connection to close", timeout=10)


def test_the_lease_ends_under_pressure(net):
    blocks, ticket, pull = net.start_pull()
    net.source.client.release(ticket)
    for _ in range(6):
        net.source.put(Blocks(24, kib=256))
    assert not pull.done()
    net.speed_up()
    with pull.result(60) as lease:
        assert lease.count == 96 and net.reader.has(blocks)


def test_the_lease_expires_and_its_slots_are_taken_before_the_pull(net):
    blocks = Blocks(96, kib=256)
    ticket = net.source.offer(blocks, ttl=0.05)
    wait_until(lambda: not net.source.status().leases)
    net.source.put(Blocks(120, kib=256))
    assert seconds_to_fail(net.reader.pull(blocks, ticket)) < 10


def test_stopped(net):
    _, _, pull = net.start_pull()
    assert net.source.stop() == 0, net.source.log[-5000:]
    assert seconds_to_fail(pull) < 10
    net.source.start()
