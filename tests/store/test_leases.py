"""Leases at their cap."""

import pytest

import kvd
from tests.peer.nodes import Blocks, Node
from tests.store.rig import KIB, MIB, Rig, model_of, numbered

MODEL, OTHER, SHARD = model_of(512 * KIB), model_of(512 * KIB, "other"), (3, 8)


def test_a_refused_lease_changes_nothing():
    rig, keys = Rig(64 * MIB), numbered(240)
    rig.lease(MODEL, keys, SHARD, pending=True)
    before = rig.books()
    with pytest.raises(kvd.PoolFull, match=f"would hold {120 * MIB} bytes"):
        rig.lease(MODEL, keys, pending=True)
    assert rig.books() == before and rig.leases.leased_bytes == 15 * MIB
    rig.lease(OTHER, keys[:80], pending=True)


def test_a_block_counts_as_its_largest_live_promise():
    rig, keys = Rig(64 * MIB), numbered(64)
    rig.lease(MODEL, keys, SHARD, pending=True, ttl=30)
    rig.lease(MODEL, keys, (0, 2), pending=True, ttl=20)
    rig.lease(MODEL, keys[:32] * 9, pending=True, ttl=10)
    for leased in (24, 16, 4, 0):
        assert rig.leases.leased_bytes == leased * MIB
        rig.wait(10.1)


@pytest.mark.parametrize("pending", [True, False])
def test_leased_blocks_cannot_grow_past_the_cap(pending):
    rig, keys = Rig(64 * MIB, 0.5), numbered(128)
    if not pending:
        rig.put(MODEL, keys, SHARD)
    rig.lease(MODEL, keys, SHARD, pending=pending)
    # 24 MiB are left under the cap, and a whole block takes the place of an eighth that is pending.
    assert rig.put(MODEL, keys) == (54 if pending else 48)
    assert 31 * MIB < rig.leases.leased_bytes <= 32 * MIB
    assert rig.put(MODEL, keys[54:], SHARD) == 74
    assert rig.put(OTHER, keys[:32]) == 32


def test_a_pull_without_a_ticket_leases_what_fits():
    blocks = Blocks(96)
    with Node(pool_size="8MiB", lease_limit="50%", peer_listen=None) as node:
        node.put(blocks)
        with node.pull(blocks).result(60) as first, node.pull(blocks).result(60) as second:
            assert first.count == second.count == 64
            node.put(other := Blocks(4))
            assert node.pull(other).result(60).count == 0
        with pytest.raises(kvd.PoolFull):
            node.client.lease(blocks.model, blocks.keys)


def test_a_shorter_lease_ends_where_every_group_can_resume():
    shape = {"layers": 1, "kv_heads": 8, "head_dim": 64 * KIB, "dtype": "uint8", "planes": 1}
    groups = {"full": kvd.Group(**shape), "state": kvd.Group(state=True, **shape | {"kv_heads": 1})}
    model, rig = kvd.Model("m", block_tokens=1, groups=groups), Rig(64 * MIB, 0.5)
    keys = numbered(96)
    rig.put(model, keys, group="full")
    rig.put(model, keys[9::10], group="state")
    assert rig.lease(model, keys, partial=True).count == 60
