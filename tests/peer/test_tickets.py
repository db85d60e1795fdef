"""A ticket opens its own lease's blocks while the lease lasts, and nothing else."""

import random

import pytest

import kvd
from tests.daemons import free_port, wait_until
from tests.peer.nodes import Blocks


def test_a_ticket_works_on_its_own_node_even_without_a_peer_port(source, reader):
    blocks = Blocks(3)
    ticket = reader.offer(blocks)
    assert reader.fetches(blocks, ticket)
    with pytest.raises(kvd.PullFailed, match="no peer port"):
        source.pull(blocks, ticket).result(60)


def test_a_ticket_serves_only_its_own_blocks_and_model(source, reader):
    blocks, other = Blocks(4), Blocks(4)
    source.put(blocks)
    source.put(other)
    ticket = source.client.lease(blocks.model, blocks.keys[:2]).ticket
    assert reader.pull(blocks, ticket).result(60).count == 2
    assert reader.client.pull(blocks.model, blocks.keys[2:], ticket).result(60).count == 0
    for node in (reader, source):
        with pytest.raises(kvd.PullFailed, match="another model"):
            node.pull(other, ticket).result(60)


@pytest.mark.parametrize("ender", ["holder", "reader"])
def test_a_released_ticket_fails_even_if_the_blocks_are_here(source, reader, ender):
    blocks = Blocks(2)
    ticket = source.offer(blocks)
    assert reader.fetches(blocks, ticket)
    for _ in range(2):
        (source if ender == "holder" else reader).client.release(ticket)
    assert blocks.model.name not in [leases.model for leases in source.status().leases]
    for node in (reader, source):
        with pytest.raises(kvd.PullFailed, match="lease has ended"):
            node.pull(blocks, ticket).result(60)


def test_an_expired_ticket_fails_the_whole_list(source, nhd_source, reader):
    blocks = Blocks(2)
    tickets = [nhd_source.offer(blocks), source.offer(blocks, ttl=0.05)]
    wait_until(lambda: blocks.model.name not in [held.model for held in source.status().leases])
    with pytest.raises(kvd.PullFailed, match="lease has ended"):
        reader.pull(blocks, tickets).result(60)


def test_forged_and_garbled_tickets_fail(source, nhd_source, reader):
    blocks = Blocks(2)
    ticket = source.offer(blocks)
    assert reader.fetches(blocks, ticket)
    secret, _, address = ticket.partition("@")
    rng = random.Random(0)
    wrong = [
        "",
        secret,
        secret + "@",
        ticket + "\n",
        " " + ticket,
        ticket.upper(),
        "x" * 100_000,
        f"kvd1.{'0' * 32}@{address}",
        f"{secret}@{nhd_source.address}",
        f"{secret}@127.0.0.1:0",
        f"{secret}@127.0.0.1:99999",
        f"{secret}@localhost:{address.partition(':')[2]}",
        f"{secret}@unix:{source.socket}",
    ]
    for place in range(len(secret) + 1):
        letter = rng.choice([c for c in "0123456789abcdef@.\0é" if c != ticket[place]])
        wrong += [ticket[:place] + letter + ticket[place + 1 :], ticket[:place]]
    for text in wrong:
        for node in (reader, source):
            with pytest.raises(kvd.PullFailed) as caught:
                node.pull(blocks, text).result(60)
            assert secret[5:] not in str(caught.value)
    assert reader.fetches(blocks, ticket)
    assert secret[5:] not in source.log + nhd_source.log + reader.log


def test_a_ticket_from_a_later_release_says_so(reader):
    with pytest.raises(kvd.PullFailed, match=r"version 2.*upgrade"):
        reader.pull(Blocks(1), "kvd2.anything").result(60)


def test_a_node_that_is_gone_is_named(reader):
    address = f"127.0.0.1:{free_port()}"
    ticket = f"kvd1.{'0' * 32}@{address}"
    with pytest.raises(kvd.PullFailed, match=f"pull from {address}"):
        reader.pull(Blocks(1), ticket).result(60)
    with pytest.raises(kvd.PullFailed, match="left to expire"):
        reader.client.release(ticket)
