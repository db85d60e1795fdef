"""Legal requests at the pool's limits: the cap on leases, room in one stretch, and names."""

import os
import random

import pytest

import kvd
from kvd.store.index import catalog
from kvd.store.pool_layout import usual_parts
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


@pytest.mark.parametrize(
    ("size", "layers", "fits"),
    [(40 * MIB, 1, False), (24 * MIB, 1, True), (40 * MIB, 80, False), (30 * MIB, 80, True)],
)
def test_a_large_block_fits_or_evicts_nothing(size, layers, fits):
    rig, keys = Rig(256 * MIB), numbered(512)
    rig.put(MODEL, keys)
    rig.lease(MODEL, keys[::50])
    before = rig.books()
    assert rig.put(model_of(size, layers=layers), numbered(3)) == 3 * fits
    assert fits or rig.books() == before
    assert rig.lookup(MODEL, keys[::50]) == 11


def test_no_room_for_the_second_slot_evicts_nothing_for_the_first():
    rig, keys = Rig(64 * MIB), numbered(128)
    rig.put(MODEL, keys)
    rig.lease(MODEL, keys[50::4])
    before = rig.books()
    assert rig.put(model_of(30 * MIB, layers=80), [b"24 and 6 MiB"]) == 0
    assert rig.books() == before


def test_a_hole_behind_many_that_are_a_little_smaller_is_found():
    rig, keys = Rig(4 * MIB, 1), numbered(12)
    sizes = [66 * KIB] + [64 * KIB] * 11
    for key, size in zip(keys, sizes, strict=True):
        rig.put(model_of(size), [key])
        rig.put(model_of(2 * KIB), [key])
    rig.lease(model_of(2 * KIB), keys)
    rest = model_of(rig.store.usage().free - 2 * KIB, "rest")
    rig.put(rest, [b"leased"])
    rig.lease(rest, [b"leased"])
    rig.put(model_of(2 * KIB), [b"spare"])
    for size in sizes[:2]:
        rig.remove(model_of(size), keys)
    assert rig.put(model_of(66 * KIB), [b"new"]) == 1


@pytest.fixture
def small_catalog(monkeypatch):
    """Room for about 40 of these names, in place of 2,663."""
    monkeypatch.setattr(catalog, "_CAPACITY", 64 * KIB)


def named(number):
    return model_of(640, f"step-{number}", layers=80)


def put_on_tp8(rig, model):
    assert [rig.put(model, [b"k"], (rank, 8)) for rank in range(8)] == [1] * 8


def test_the_least_used_names_go_with_their_blocks(small_catalog):
    fd = os.memfd_create("pool")
    os.ftruncate(fd, usual_parts(64 * MIB).end)
    rig = Rig(64 * MIB, fd=fd)
    for number in range(150):
        put_on_tp8(rig, named(number))
        if number == 1:
            rig.lease(named(1), [b"k"], ttl=600)
        assert rig.lookup(named(0), [b"k"]) == 1
    for current in (rig, Rig(64 * MIB, fd=fd)):
        there = [number for number in range(150) if current.lookup(named(number), [b"k"])]
        assert 30 < len(there) < 50 and there == [0, 1, *range(152 - len(there), 150)]
        assert current.store.usage().stored == len(there) * 16 * 2 * KIB
    assert rig.store.evictions == 150 - len(there)
    put_on_tp8(current, named(150))
    os.close(fd)


def test_names_that_are_all_leased_refuse_another_and_stay(small_catalog):
    rig = Rig(64 * MIB)
    with pytest.raises(kvd.PoolFull, match="release leases"):
        for number in range(100):
            for rank in range(8):
                before = rig.books()
                rig.put(named(number), [b"k"], (rank, 8))
                rig.lease(named(number), [b"k"], (rank, 8))
    assert rig.books() == before and number > 30
    rig.wait(31)
    put_on_tp8(rig, named(100))


def test_a_model_with_endless_kinds_of_shard_loses_only_its_own(small_catalog):
    rig, hog, choose = Rig(64 * MIB), model_of(512, "hog", layers=64), random.Random(0)
    put_on_tp8(rig, named(0))
    for key in numbered(1500):
        assert rig.put(hog, [key], layers=choose.sample(range(64), 9)) == 1
    assert rig.store.evictions and rig.lookup(named(0), [b"k"]) == 1
