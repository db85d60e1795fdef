"""Tenants beside the release, which knows none."""

import pytest

import kvd
from tests.end_to_end.tenants.helpers import count
from tests.peer.nodes import Blocks


def test_the_release_neither_serves_nor_takes_a_tenants_blocks(old, new):
    blocks, red = Blocks(2), new["red"]
    theirs = old.offer(blocks)
    with pytest.raises(kvd.PullFailed, match="upgrade the older kvd"):
        red.pull(blocks, theirs.replace("@", ".red@")).result(60)
    assert count(red, blocks) == 0
    old.client.release(theirs)

    blocks = Blocks(2)
    ticket = red.offer(blocks)
    for text in (ticket, ticket.replace(".red", "")):
        with pytest.raises(kvd.PullFailed):
            old.pull(blocks, text).result(60)
    assert count(old, blocks) == 0
    red.client.release(ticket)
