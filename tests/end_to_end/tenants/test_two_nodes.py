"""Tenants' pulls between nodes, by ticket and through a directory."""

import pytest

import kvd
from kvd.v1 import kvd_pb2 as pb
from tests.daemons import wait_until
from tests.end_to_end.tenants.helpers import count, pulled, twin
from tests.peer.nodes import Blocks


def test_a_ticket_serves_only_its_tenant_on_another_node(hosts):
    source, reader = hosts
    blocks = Blocks(3)
    source.put(twin(blocks, 1))
    ticket = source["red"].offer(blocks)
    for other, suffix in (("", ""), ("green", ".green")):
        for text in (ticket, ticket.replace(".red", suffix)):
            with pytest.raises(kvd.PullFailed):
                reader[other].pull(blocks, text).result(60)
            reader[other].client.release(text)
    assert reader["red"].fetches(blocks, ticket)
    assert [count(reader[other], blocks) for other in ("", "green")] == [0, 0]
    reader["red"].client.release(ticket)
    assert not source["red"].status().leases


def test_the_directory_leads_each_tenant_to_its_own(hosts):
    source, reader = hosts
    red, only_red = Blocks(3), Blocks(1)
    twins = {"red": red, "": twin(red, 1)}
    for tenant, blocks in twins.items():
        source[tenant].put(blocks)
    source["red"].put(only_red)
    source["red"].call("Flush", pb.FlushRequest())
    for tenant, blocks in twins.items():
        wait_until(lambda t=tenant, b=blocks: pulled(reader[t], b) == 3)
        assert reader[tenant].has(blocks)
    wait_until(lambda: pulled(reader["red"], only_red))
    assert [pulled(reader["green"], red), pulled(reader, only_red)] == [0, 0]


def test_a_node_that_lacks_the_tenant_says_so(hosts):
    source, reader = hosts
    blocks = Blocks(1)
    ticket = source.offer(blocks)
    with pytest.raises(kvd.PullFailed, match="the source has no tenant 'green'"):
        reader["green"].pull(blocks, ticket.replace("@", ".green@")).result(60)
    source.client.release(ticket)


def test_a_tenants_clear_of_the_cluster_reaches_only_its_own_blocks(hosts):
    blocks, views = Blocks(1), [host[tenant] for host in hosts for tenant in ("", "red")]
    for view in views:
        view.put(blocks)
    request = pb.ClearRequest(model=blocks.model.name, cluster=True, timeout=50)
    assert hosts[1]["red"].call("Clear", request).blocks == 2
    assert [count(view, blocks) for view in views] == [1, 0, 1, 0]


def test_a_tenant_clears_only_its_own_across_the_cluster(hosts):
    one, other = hosts
    blocks = Blocks(2)
    for host in hosts:
        host.put(blocks)
        host["red"].put(blocks)
    reply = other["red"].call("Clear", pb.ClearRequest(model=blocks.model.name, cluster=True))
    assert [(node.state, node.blocks) for node in reply.nodes] == [
        (pb.ClearReply.Node.CLEARED, 2)
    ] * 2
    assert [pulled(host["red"], blocks) for host in hosts] == [0, 0]
    assert one.has(blocks) and other.has(blocks)
