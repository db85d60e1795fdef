"""A request that says `more` holds its blocks until the rest comes, which may be never."""

import pytest

from kvd.daemon.workers.transfers import Transfers
from kvd.geometry.model import space_of
from kvd.store import pack_keys, writes
from tests.store.rig import numbered
from tests.store.test_shares import HALVES, Shared, model


@pytest.mark.parametrize("repeats", [1, 300])
def test_an_endless_chain_keeps_no_tenant_from_its_share(monkeypatch, repeats):
    monkeypatch.setattr(writes, "_MOST_POLLS", 0)
    rig, red, blue = Shared(HALVES), model("red", 16), model("blue", 256)
    rig.put(red, numbered(256))
    space, scattered, chain = space_of(red, None), numbered(256)[::8], []
    transfers, rows = Transfers(rig.store, None, "HND"), rig.store.find(space, pack_keys(scattered))
    for _ in range(repeats):
        with rig.store.hold(space, rows) as hold:
            rig.run(transfers._add_to_chain(chain, hold, False))

    assert rig.put(blue, numbered(7)) == 7
    assert rig.held(red, scattered) == set(scattered) and len(rig.held(blue, numbered(7))) == 7
    rig.run(transfers.end_chain(chain, False))
    assert not rig.store._index.tables.blocks["placing"].any()


def test_a_chains_blocks_stay_in_place_while_they_are_copied(monkeypatch):
    monkeypatch.setattr(writes, "_MOST_POLLS", 0)
    rig, red = Shared(HALVES), model("red", 16)
    rig.put(red, numbered(256))
    space = space_of(red, None)
    with rig.store.hold(space, rig.store.find(space, pack_keys(numbered(256)[::8]))) as copy:
        rig.run(Transfers(rig.store, None, "HND")._add_to_chain([], copy, False))
        assert rig.put(model("blue", 256), numbered(1)) == 0
