"""The reader or the link fails in the middle of a transfer, with the default time-out."""

import re
import time
from collections import Counter

import pytest

import kvd
from tests.daemons import wait_until
from tests.peer.network import DATA_PORTS, network, seconds_to_fail
from tests.peer.nodes import Blocks


@pytest.fixture(scope="module")
def hosts():
    with network() as made:
        yield made


@pytest.fixture
def net(hosts):
    yield hosts
    hosts.recover()


def test_a_node_that_only_reads_makes_its_agent_before_any_pull(net):
    log = net.reader.log
    assert log.index("NIXL uses TCP on eth0") < log.index("is serving")
    wait_until(lambda: net.inside(net.reader, "ss -Hltn").count("10.77.0.2:") >= 2, "two lanes")


def test_nixl_listens_only_on_the_peer_interface_and_the_data_ports(net):
    assert net.works(net.source, net.reader)
    for node, host in ((net.source, "10.77.0.1"), (net.reader, "10.77.0.2")):
        listening = re.findall(r"([\d.*]+)\]?:(\d+) ", net.inside(node, "ss -Hltn"))
        assert {address for address, _ in listening} == {host}
        assert {int(port) for _, port in listening} <= {7477, *DATA_PORTS}


def test_a_long_pull_uses_both_lanes(net):
    def received():
        table = net.inside(net.reader, "ss -HOtin state established")
        found = re.findall(r"(\S+:\d+) +(\S+:\d+) .*bytes_received:(\d+)", table)
        return Counter({(own, other): int(size) for own, other, size in found})

    before = received()
    blocks, ticket, pull = net.start_pull()
    wait_until(lambda: sum(size > 1 << 18 for size in (received() - before).values()) == 2)
    net.speed_up()
    with pull.result(60):
        assert net.reader.has(blocks)
    net.source.client.release(ticket)


def test_pulls_that_are_given_up_fail_no_others(net):
    """Each replaced agent took two data ports for a minute, until no pull could get an agent."""

    def ports(node):
        return set(net.inside(node, "ss -Hltn").split())

    blocks = Blocks(32, kib=256)
    assert net.works(net.source, net.other)
    before = ports(net.source)
    for _ in range(len(DATA_PORTS) // 2 + 2):
        with kvd.connect(net.reader.socket) as client:
            _, ticket, _ = net.start_pull(blocks, client)
        net.source.client.release(ticket)
        wait_until(lambda: not net.reader.status().pool.reserved_bytes)
        net.speed_up()
        assert net.works(net.source, net.other) and net.works(net.source, net.reader)
        assert ports(net.source) == before, "the source has replaced its agent"


def test_a_pull_goes_on_while_another_reader_dies(net):
    blocks = Blocks(16, kib=256)
    other_ticket = net.source.offer(blocks)
    _, ticket, _ = net.start_pull()
    healthy = net.other.pull(blocks, other_ticket)
    wait_until(lambda: healthy.done() or net.other.status().pool.reserved_bytes)
    net.reader.kill()
    net.reader.launch()
    with healthy.result(60):
        assert net.other.has(blocks)
    net.source.client.release([ticket, other_ticket])
    net.reader.wait_ready()


def test_killed_and_restarted(net):
    _, ticket, pull = net.start_pull()
    net.reader.kill()
    with pytest.raises(kvd.Unavailable):
        pull.result(60)
    net.reader.launch()
    net.speed_up()
    assert net.works(net.source, net.other)
    net.source.client.release(ticket)
    net.source.wait_empty()
    net.reader.wait_ready()


def test_stopped(net):
    _, ticket, pull = net.start_pull()
    assert net.reader.stop() == 0
    with pytest.raises((kvd.Unavailable, kvd.PullFailed)):
        pull.result(60)
    net.source.client.release(ticket)
    net.reader.start()


def test_paused(net):
    blocks, ticket, pull = net.start_pull()
    net.reader.pause()
    paused = time.monotonic()
    try:
        net.speed_up()
        assert net.works(net.source, net.other)
        net.source.client.release(ticket)
        net.source.wait_empty()
        assert time.monotonic() - paused < 10
    finally:
        net.reader.resume()
    assert seconds_to_fail(pull) < 10
    assert net.reader.client.lookup(blocks.model, blocks.keys) == 0


def test_the_link_drops(net):
    assert net.works(net.source, net.other)
    blocks, ticket, pull = net.start_pull()
    net.set_link("down")
    try:
        assert net.works(net.other, net.reader)
        assert seconds_to_fail(pull) < 10
        net.reader.wait_empty()
        net.source.client.release(ticket)
        net.source.wait_empty()
    finally:
        net.set_link("up")
    assert net.reader.client.lookup(blocks.model, blocks.keys) == 0
    assert net.works(net.source, net.other)
