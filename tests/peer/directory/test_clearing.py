"""`kvd clear --cluster` and removals, between real daemons."""

import signal
from contextlib import ExitStack

import pytest

import kvd
from kvd.v1 import kvd_pb2 as pb
from tests import released
from tests.daemon.helpers import run_kvd
from tests.daemons import wait_until
from tests.peer.directory.servers import Server
from tests.peer.nodes import Blocks, Node, started

State = pb.ClearReply.Node


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The directory, a plain node, one whose pool and disk survive, and one that only reads."""
    folder = tmp_path_factory.mktemp("clearing")
    with Server() as server, ExitStack() as stack:
        shared = {"directory": server.url, "directory_timeout": 30}
        kept = {"pool_file": folder / "pool", "disk_path": folder / "disk", "disk_size": "64MiB"}
        nodes = started(stack, shared, shared | kept, shared | {"peer_listen": None})
        yield server, *nodes
        for node in nodes:
            node.check_health()


def count(node, blocks, ticket=None):
    with node.pull(blocks, ticket).result(60) as lease:
        return lease.count


def clear(node, blocks):
    """Each node's state by its name, once three have cleared or are known to be down."""

    def states():
        try:
            request = pb.ClearRequest(model=blocks.model.name, cluster=True)
            found = {n.name: n.state for n in node.call("Clear", request).nodes}
        except Exception:  # it has yet to notice that the directory is back
            return None
        return len(found) >= 3 and found

    return wait_until(states, "a clear")


def test_a_clear_reaches_every_pool_and_disk_and_no_other_model(fleet):
    _, plain, keeper, reader = fleet
    wrong, other = Blocks(3), Blocks(2)
    keeper.put(wrong)
    keeper.put(other)
    assert not keeper.call("Flush", pb.FlushRequest()).unwritten_blocks
    wait_until(lambda: count(reader, wrong) == 3)
    alone = run_kvd("clear", wrong.model.name, "--socket", reader.socket)
    assert alone.stdout == "dropped 3 blocks\n" and "add --cluster" in alone.stderr
    wait_until(lambda: count(reader, wrong) == 3)

    # The node that is asked has never seen the model.
    done = run_kvd("clear", "--cluster", wrong.model.name, "--socket", plain.socket)
    assert done.returncode == 0, done.stderr
    assert f"{keeper.address}: dropped 3 blocks from the pool, and 3 from the disk" in done.stdout
    assert f":{reader.socket}: dropped 3 blocks\n" in done.stdout
    assert "cleared 3 of the cluster's 3 nodes: dropped 6 blocks" in done.stdout
    assert [count(node, wrong) for node in (plain, keeper, reader)] == [0, 0, 0]
    plain.put(wrong)
    wait_until(lambda: count(reader, wrong) == 3 and count(reader, other) == 2)


def test_a_node_that_was_down_clears_once_though_the_directory_forgot(fleet):
    server, plain, keeper, _ = fleet
    blocks = Blocks(3)
    keeper.put(blocks)
    assert keeper.stop(signal.SIGTERM) == 0
    done = run_kvd("clear", "--cluster", blocks.model.name, "--socket", plain.socket)
    assert done.returncode == 1 and f"{keeper.address}: is down" in done.stdout
    assert "cleared 2 of the cluster's 3 nodes" in done.stdout

    server.kill()
    wait_until(lambda: plain.metric("kvd_directory_up") == 0)
    refused = run_kvd("clear", "--cluster", "--socket", plain.socket)
    assert refused.returncode == 1 and "nothing was cleared" in refused.stderr
    server.start()
    keeper.start()
    wait_until(lambda: f"'{blocks.model.name}' dropped 3 blocks, and 3 on disk" in keeper.log)
    assert count(keeper, blocks) == 0

    keeper.put(blocks)
    keeper.restart()
    wait_until(lambda: count(plain, blocks) == 3)
    assert keeper.has(blocks)


def test_a_removed_block_comes_from_no_peer_until_the_cluster_is_cleared(fleet):
    _, plain, keeper, reader = fleet
    blocks = Blocks(4)
    ticket = plain.offer(blocks)
    wait_until(lambda: count(keeper, blocks) == 4)
    assert keeper.client.remove(blocks.model, blocks.keys[2:]) == 2
    assert (count(keeper, blocks), count(keeper, blocks, ticket)) == (2, 2)
    assert count(reader, blocks, ticket) == 4
    assert set(clear(reader, blocks).values()) == {State.CLEARED}
    assert keeper.fetches(blocks, plain.offer(blocks))


def test_no_ticket_brings_blocks_back_from_a_node_that_has_yet_to_clear(fleet, source):
    _, plain, _, reader = fleet
    blocks = Blocks(2)
    with Server() as elsewhere, Node(directory=elsewhere.url) as late:  # so it never hears of it
        ticket = late.offer(blocks)
        assert count(reader, blocks, ticket) == 2
        assert set(clear(plain, blocks).values()) == {State.CLEARED}
        with pytest.raises(kvd.PullFailed, match="has not done the cluster's last clear"):
            count(reader, blocks, ticket)
    assert count(reader, blocks) == 0
    assert reader.fetches(blocks, source.offer(blocks))  # it has no directory, and never clears


def test_an_older_release_is_named_and_is_no_source_any_more(fleet):
    server, plain, _, reader = fleet
    blocks = Blocks(2)
    with Node(prefix=released.prefix(), directory=server.url) as old:
        ticket = old.offer(blocks)
        wait_until(lambda: count(reader, blocks) == 2)
        assert clear(plain, blocks)[old.address] == State.TOO_OLD
        assert count(reader, blocks) == 0 and "has not done the cluster's last clear" in reader.log
        assert reader.fetches(blocks, ticket)
        asked = run_kvd("clear", "--cluster", "--socket", old.socket)
        assert asked.returncode == 1 and "cleared this node only" in asked.stderr


def test_without_a_directory_nothing_is_cleared(source):
    blocks = Blocks(1)
    source.put(blocks)
    refused = run_kvd("clear", "--cluster", "--socket", source.socket)
    assert refused.returncode == 1 and "no directory" in refused.stderr and source.has(blocks)
