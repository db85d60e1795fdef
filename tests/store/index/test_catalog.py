"""A full catalog gives up the names that are least used."""

import asyncio
import os
import random

import pytest

import kvd
from kvd.geometry.model import space_of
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


@pytest.mark.parametrize("private", [False, True])
def test_slots_that_a_crash_left_unwritten_neither_doom_nor_spare_a_block(monkeypatch, private):
    monkeypatch.setattr(catalog, "_CAPACITY", 8 * KIB)
    fd, copy = os.memfd_create("pool"), os.memfd_create("pool at the crash")
    os.ftruncate(fd, usual_parts(4 * MIB).end)
    crashing, models = Rig(4 * MIB, fd=fd), [named(0), *(model_of(8, f"{n}") for n in range(40))]
    crashing.put(models[0], [b"k"])
    *_, end = crashing.start_write(models[0], numbered(100), private=private)
    os.sendfile(copy, fd, 0, os.fstat(fd).st_size)
    end()
    rig = Rig(4 * MIB, fd=copy)
    for model in models[1:]:
        rig.put(model, [b"k"])
    there = [rig.lookup(model, [b"k"]) for model in models]
    assert there == sorted(there) and 20 < sum(there) < 40
    os.close(fd)
    os.close(copy)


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


@pytest.mark.parametrize("seed", range(4))
def test_a_sweep_spares_what_is_leased_between_its_steps_and_may_stop_at_any(monkeypatch, seed):
    for name, value in {"_CAPACITY": 8 * KIB, "_STEP_ENTRIES": 1, "_STEP_EXTENTS": 8}.items():
        monkeypatch.setattr(catalog, name, value)
    monkeypatch.setattr(catalog, "_EVICT_DOWN_TO", 3 / 4)
    fd, choose = os.memfd_create("pool"), random.Random(seed)
    os.ftruncate(fd, usual_parts(MIB).end)
    rig, models = Rig(MIB, fd=fd), [model_of(8, f"{n:02}") for n in range(99)]
    names = rig.store._index.catalog

    def there(rig):
        return [model for model in models if rig.lookup(model, [model.name.encode()])]

    while not names.must_wait(new := space_of(models[len(names.spaces)], None)) or (
        names._sweep_at < 1
    ):
        model = models[len(names.spaces)]
        rig.put(model, [model.name.encode()])
    before, leased = there(rig), []
    sweep = rig._loop.create_task(names.make_room(new))
    for step in range(choose.randrange(12, 30) if seed % 2 else 1000):
        rig._loop.call_soon(rig._loop.stop)
        rig._loop.run_forever()
        if sweep.done():
            break
        if step % 4 == 3 and len(leased) < 3:
            model = choose.choice(before[:6])
            leased += [model] * rig.lease(model, [model.name.encode()]).count
    sweep.cancel()
    rig.run(asyncio.wait([sweep]))
    for model in models[-3:]:
        assert rig.put(model, [model.name.encode()]) == 1
    left = there(rig)
    assert leased and all(model in left for model in [*leased, *before[-5:], *models[-3:]])
    assert rig.store.evictions == len(before) + 3 - len(left) > 0
    assert there(Rig(MIB, fd=fd)) == left
    os.close(fd)


def test_a_pending_lease_makes_room_for_all_its_groups(small_catalog):
    rig, group = Rig(64 * MIB), kvd.Group(layers=1, kv_heads=1, head_dim=1, dtype="uint8")
    for number in range(12):
        model = kvd.Model(f"{number}", block_tokens=1, groups={f"{n}": group for n in range(60)})
        lease = rig.lease(model, [b"k"], pending=True)
        assert [len(hold.rows) for hold in lease.holds.values()] == [1] * 60
        rig.leases.release(lease.id)
