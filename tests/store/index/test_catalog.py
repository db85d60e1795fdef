"""A full catalog gives up the names that are least used."""

import os
import random

import pytest

import kvd
from kvd.store.index import catalog
from kvd.store.pool_layout import usual_parts
from tests.store.rig import KIB, MIB, Rig, model_of, numbered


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
