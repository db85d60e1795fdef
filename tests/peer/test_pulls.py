"""What travels, who waits for whom, and what a pull leaves behind."""

import time
from pathlib import Path

import pytest

import kvd
from tests.daemons import wait_until
from tests.peer.nodes import Blocks, Node, started


def test_only_the_blocks_that_the_reader_lacks_travel(source, reader):
    blocks = Blocks(8)
    reader.put(blocks, slice(0, 8, 3))
    ticket, before = source.offer(blocks), reader.pulled
    served, own = source.metric("kvd_peer_served_bytes_total"), source.pulled
    for _ in range(2):
        assert reader.fetches(blocks, ticket)
        assert reader.pulled - before == blocks.size * 5 // 8
    assert source.metric("kvd_peer_served_bytes_total") - served == blocks.size * 5 // 8
    assert source.pulled == own


def test_many_pulls_of_the_same_blocks_move_them_once(source, nhd_source, reader):
    blocks = Blocks(128)
    tickets, before = [source.offer(blocks), nhd_source.offer(blocks)], reader.pulled
    pulls = [reader.pull(blocks, tickets[i % 2]) for i in range(24)]
    assert [pull.result(60).count for pull in pulls] == [128] * 24
    assert reader.has(blocks)
    assert reader.pulled - before == blocks.size


def test_local_blocks_and_two_sources_add_up(source, nhd_source, reader):
    blocks = Blocks(8)
    reader.put(blocks, slice(2))
    tickets = []
    for node, part in ((source, slice(2, 4)), (nhd_source, slice(4, 7))):
        node.put(blocks, part)
        tickets.append(node.client.lease(blocks.model, blocks.keys[part]).ticket)
    assert reader.pull(blocks, tickets).result(60).count == 7
    assert reader.has(blocks, slice(7))


def test_many_small_blocks_in_any_order_with_repeats(source, reader):
    blocks = Blocks(5000, kib=1)
    ticket, before = source.offer(blocks), reader.pulled
    keys = blocks.keys[:3] + blocks.keys[::-1]
    assert reader.client.pull(blocks.model, keys, ticket).result(60).count == 5003
    assert reader.has(blocks)
    assert reader.pulled - before == blocks.size
    assert reader.client.pull(blocks.model, [], ticket).result(60).count == 0


def test_a_pull_waits_for_the_blocks_of_a_pending_lease(source, reader):
    blocks = Blocks(4)
    ticket = source.client.lease(blocks.model, blocks.keys, pending=True).ticket
    # More than there are turns, and with a key that the lease does not have.
    pulls = [reader.client.pull(blocks.model, [*blocks.keys, b"more"], ticket) for _ in range(10)]
    pulls.append(source.pull(blocks, ticket))
    reader.wait_for_pulls(10, on="blocks")
    source.put(blocks, slice(3))
    other = Blocks(2)
    assert reader.fetches(other, source.offer(other))
    assert not any(pull.done() for pull in pulls)
    source.put(blocks, slice(3, 4))
    assert [pull.result(60).count for pull in pulls] == [4] * 11
    assert reader.has(blocks)


@pytest.mark.parametrize("own", [False, True])
def test_two_pending_leases_that_only_together_have_the_blocks(source, nhd_source, reader, own):
    blocks, nodes = Blocks(4), (source, reader if own else nhd_source)
    tickets = [node.client.lease(blocks.model, blocks.keys, pending=True).ticket for node in nodes]
    pull = reader.pull(blocks, tickets)
    for first, node in enumerate(nodes):
        reader.wait_for_pulls(1, on="blocks")
        node.put(blocks, slice(first, 4, 2))
    assert pull.result(60).count == 4
    assert reader.has(blocks)


def test_a_waiting_pull_fails_when_the_pending_lease_ends(source, reader):
    blocks = Blocks(4)
    lease = source.client.lease(blocks.model, blocks.keys, pending=True)
    source.put(blocks, slice(2))
    pulls = [node.pull(blocks, lease.ticket) for node in (reader, source)]
    for node in (reader, source):
        node.wait_for_pulls(1, on="blocks")
    lease.release()
    for pull in pulls:
        with pytest.raises(kvd.PullFailed, match="lease has ended"):
            pull.result(60)


def test_a_pull_does_not_wait_for_a_block_that_was_removed(source, reader):
    blocks = Blocks(4)
    with source.client.lease(blocks.model, blocks.keys, pending=True) as lease:
        source.put(blocks, slice(2))
        pull = reader.pull(blocks, lease.ticket)
        reader.wait_for_pulls(1, on="blocks")
        assert source.client.remove(blocks.model, blocks.keys[1:2]) == 1
        assert pull.result(20).count == 1


def test_a_closed_client_leaves_no_pull_waiting(source, reader):
    blocks = Blocks(2)
    with source.client.lease(blocks.model, blocks.keys, pending=True) as lease:
        with kvd.connect(reader.socket) as client:
            client.pull(blocks.model, blocks.keys, lease.ticket)
            reader.wait_for_pulls(1, on="blocks")
        reader.wait_for_pulls(0, on="blocks")


def test_a_small_reader_evicts_for_a_pull_and_says_when_it_cannot(source):
    with Node(peer_listen=None, pool_size="4MiB") as small:
        old, wanted, large = Blocks(60), Blocks(48), Blocks(80)
        small.put(old)
        with small.pull(wanted, source.offer(wanted)).result(60):
            with pytest.raises(kvd.PoolFull):
                small.pull(large, source.offer(large)).result(60)
            assert small.has(wanted)
        small.wait_empty()
        small.check_health()


def test_idle_peers_are_cheap(source, reader):
    blocks = Blocks(2)
    assert reader.fetches(blocks, source.offer(blocks))

    def quiet():
        before = [node.cpu_seconds for node in (source, reader)]
        time.sleep(1)
        # One tick of the kernel's clock is 1%. A spinning progress thread would take them all.
        return all(n.cpu_seconds - b < 0.025 for n, b in zip((source, reader), before, strict=True))

    wait_until(quiet, "both daemons to rest", timeout=10)
    for node in (source, reader):
        assert "libtorch" not in Path(f"/proc/{node.process.pid}/maps").read_text()


def test_a_node_without_nixl_serves_its_own_workers(source, stack, tmp_path):
    for package in ("nixl_cu12", "nixl_cu13"):
        (tmp_path / f"{package}.py").touch()
    env = {"PYTHONPATH": str(tmp_path)}
    (bare,) = started(stack, {"peer_listen": None, "peer_transport": "UCX", "env": env})
    own, far = Blocks(2), Blocks(2)
    with bare.client.lease(own.model, own.keys, pending=True) as lease:
        bare.put(own)
        assert bare.fetches(own, lease.ticket)
    with pytest.raises(kvd.PullFailed, match="pip install nixl"):
        bare.pull(far, source.offer(far)).result(60)
    bare.wait_empty()
    bare.check_health()
