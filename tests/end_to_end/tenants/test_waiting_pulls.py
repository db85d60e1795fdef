"""A pull may wait for a pending lease for hours. Meanwhile it keeps no borrowed room."""

import pytest

import kvd
from tests.daemons import wait_until
from tests.end_to_end.tenants.helpers import count
from tests.peer.nodes import Blocks


def test_a_waiting_pull_pins_only_what_is_leased(hosts):
    host, borrowed = hosts[1], Blocks(61, kib=1024)
    red, owed = host["red"], Blocks(16, kib=1024)
    host.clear()
    red.put(borrowed, slice(60))
    with red.client.lease(borrowed.model, borrowed.keys[60:], ttl=600, pending=True) as lease:
        pull = red.pull(borrowed, lease.ticket)
        host.wait_for_pulls(1, "blocks")
        host.put(owed)
        assert count(host, owed) == 16
    assert isinstance(pull.exception(60), kvd.PullFailed | kvd.PoolFull)
    host.clear()


@pytest.mark.parametrize("node", [0, 1])
def test_it_fails_once_an_ended_leases_blocks_exceed_the_share(host, hosts, node):
    """The tenant's share is 16 MiB."""
    red, reader, first = host["red"], hosts[node]["red"], Blocks(11, kib=1024)
    red.put(first, slice(10))
    ended = red.client.lease(first.model, first.keys[:10], ttl=600)
    with reader.client.lease(first.model, first.keys[10:], ttl=600, pending=True) as pending:
        pull = reader.pull(first, [ended.ticket, pending.ticket])
        hosts[node].wait_for_pulls(1, "blocks")
        red.client.release(ended.ticket)
        ticket = red.offer(Blocks(10, kib=1024))
        with pytest.raises(kvd.PullFailed, match="has ended"):
            pull.result(60)
        red.client.release(ticket)
    wait_until(lambda: not host.status().leases)
