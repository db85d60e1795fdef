"""Lookups and leases that go in steps, while the pool changes between them."""

import asyncio
import random

import numpy as np
import pytest

import kvd
from kvd.geometry.model import space_of
from kvd.geometry.shard import wants_of
from kvd.store import GRANULE, Use, first_occurrences, pack_keys
from kvd.system import turns
from tests.store.rig import KIB, MIB, Rig, model_of, numbered

BLOCK, WINDOW = 16 * KIB, 11
SHAPE = {"layers": 1, "kv_heads": 8, "head_dim": BLOCK // 8, "dtype": "uint8", "planes": 1}
GROUPS = {"full": kvd.Group(**SHAPE), "window": kvd.Group(window=WINDOW, **SHAPE)}
MODEL, PLAIN = kvd.Model("hybrid", block_tokens=1, groups=GROUPS), model_of(BLOCK)
WANTS = wants_of(MODEL, ())


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    monkeypatch.setattr(turns, "STEP", 4)


def resumable(stored, keys):
    return max(
        count
        for count in range(len(keys) + 1)
        if {*keys[:count]} <= stored["full"] and {*keys[:count][-WINDOW:]} <= stored["window"]
    )


def leased(stored, keys, count):
    """The bytes that a lease of that count holds. A window keeps a block more than it needs."""
    return BLOCK * (len({*keys[:count]}) + len({*keys[:count][-WINDOW - 1 :]} & stored["window"]))


def filled(dice, lease_limit=0.9):
    """A rig with most of a chain, in which keys repeat."""
    rig, keys = Rig(4 * MIB, lease_limit), dice.choices(numbered(100), k=60)
    stored = {group: {key for key in keys if dice.random() < 0.98} for group in GROUPS}
    for group in GROUPS:
        rig.put(MODEL, sorted(stored[group]), group=group)
    return rig, keys, stored


def begin(rig, work, steps):
    """Start a task, and let it take so many steps."""

    async def start():
        return asyncio.create_task(work)

    task = rig.run(start())
    for _ in range(steps):
        rig._loop.call_soon(rig._loop.stop)
        rig._loop.run_forever()
    return task


def assert_nothing_is_held(rig):
    blocks = rig.store._index.tables.blocks
    assert not rig.leases.leased_bytes and not rig.leases.live and not rig.leases._promises
    assert not any(blocks[name].any() for name in ("pins", "leases", "promised"))


@pytest.mark.parametrize("seed", range(12))
def test_steps_give_the_oracles_answers(seed):
    rig, keys, stored = filled(random.Random(seed), lease_limit=40 * BLOCK / (4 * MIB))
    assert rig.run(rig.store.lookup(WANTS, pack_keys(keys))) == resumable(stored, keys)
    lease = rig.lease(MODEL, keys, partial=True)
    assert lease.count == resumable(stored, keys[: lease.count])
    assert rig.leases.leased_bytes == leased(stored, keys, lease.count) <= 40 * BLOCK
    longer = [c for c in range(lease.count + 1, 61) if resumable(stored, keys[:c]) == c]
    assert not longer or leased(stored, keys, longer[0]) > 40 * BLOCK
    rig.run(rig.leases.release_in_turns(lease.id))
    assert_nothing_is_held(rig)


@pytest.mark.parametrize("steps", range(0, 110, 5))
def test_a_lease_keeps_what_it_counts_whenever_a_flood_comes(steps):
    rig, keys, _ = filled(random.Random(4))
    task = begin(rig, rig.leases.grant(MODEL, WANTS, pack_keys(keys)), steps)
    evict_most(rig)
    lease = rig.run(task)
    rig.put(PLAIN, numbered(256, 1000))
    assert rig.lookup(MODEL, keys[: lease.count]) == lease.count
    rig.wait(31)
    rig.run(settle())
    assert_nothing_is_held(rig)


def evict_most(rig):
    """As a flood would, but between two turns of the loop."""
    index = rig.store._index
    rows = np.flatnonzero((index.tables.blocks["pins"] == 0) & (index.tables.names["space"] != 0))
    index._evict(rows[20:])


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


@pytest.mark.parametrize("steps", range(0, 70, 7))
def test_two_grants_at_once_stay_under_the_cap(steps):
    rig = Rig(4 * MIB, 0.25)

    def grant(start):
        keys = pack_keys(numbered(40, start))
        return rig.leases.grant(PLAIN, wants_of(PLAIN, ()), keys, pending=True)

    tasks = [begin(rig, grant(0), steps), begin(rig, grant(100), 0)]
    rig.run(asyncio.wait(tasks))
    assert sorted(type(task.exception()).__name__ for task in tasks) == ["NoneType", "PoolFull"]
    assert rig.leases.leased_bytes == 40 * BLOCK and len(rig.leases.live) == 1


@pytest.mark.parametrize("partial", [False, True])
def test_two_grants_of_one_chain_at_once_pay_for_it_once(partial):
    rig, keys = Rig(4 * MIB, 0.25), numbered(60)
    rig.put(PLAIN, keys)

    def grant():
        return rig.leases.grant(PLAIN, wants_of(PLAIN, ()), pack_keys(keys), partial=partial)

    for steps in range(0, 60, 3):
        tasks = [begin(rig, grant(), steps), begin(rig, grant(), 0)]
        for lease in rig.run(asyncio.gather(*tasks)):
            assert lease.count == 60
            rig.leases.release(lease.id)


def test_a_pending_lease_counts_no_block_that_its_own_empty_rows_have_evicted(monkeypatch):
    monkeypatch.setattr(turns, "STEP", 1024)
    tiny = kvd.Group(**SHAPE | {"head_dim": 1})
    rig, keys = Rig(4 * MIB), numbered(400)
    model = kvd.Model("tiny", block_tokens=1, groups={"a": tiny, "b": tiny})
    for group in "ba":
        rig.put(model, keys[:10], group=group)
    rig.put(model_of(8), numbered(rig.store.usage().free // GRANULE))
    spare = np.full((rig.store.max_rows - rig.store.used_rows, 5), 32, np.uint64)
    spare[:, 0] = range(len(spare))
    with rig.store.hold_or_create(space_of(PLAIN, None), spare):
        lease = rig.lease(model, keys, pending=True)
    assert rig.store.evictions and lease.count == rig.lookup(model, keys)


@pytest.mark.parametrize("pending", [False, True])
def test_a_grant_or_a_release_that_is_cancelled_leaves_nothing(pending):
    rig, keys, _ = filled(random.Random(4))
    for steps in range(0, 130, 3):
        task = begin(rig, rig.leases.grant(MODEL, WANTS, pack_keys(keys), pending=pending), steps)
        if task.done():
            task = begin(rig, rig.leases.release_in_turns(task.result().id), 1)
        task.cancel()
        rig.run(settle())
        assert task.cancelled()
        assert_nothing_is_held(rig)


def test_smaller_promises_count_again_after_a_release_in_steps():
    rig, keys = Rig(4 * MIB), numbered(30)
    rig.lease(PLAIN, keys[5:], (0, 2), pending=True)
    rig.run(rig.leases.release_in_turns(rig.lease(PLAIN, keys * 2, pending=True).id))
    assert rig.leases.leased_bytes == 25 * BLOCK // 2


@pytest.mark.parametrize("asked", [False, True])
def test_a_chain_that_is_used_in_steps_is_still_one_chain(asked):
    rig, keys, space = Rig(4 * MIB), pack_keys(numbered(30)), space_of(PLAIN, None)
    rig.put(PLAIN, numbered(30))
    rows = rig.store.find(space, keys)

    async def put():
        await rig.store.end_chain([rig.store.hold(space, rows)], Use.PUT)

    rig.run(rig.store.lookup(wants_of(PLAIN, ()), keys) if asked else put())
    assert (rig.store.parent_keys(rows[1:]) == keys[:-1]).all()
    assert_nothing_is_held(rig)


def test_first_occurrences():
    keys = random.Random(0).choices([*numbered(300), b"1\0", bytes(32), bytes(31)], k=900)
    assert first_occurrences(pack_keys(keys)).tolist() == sorted({keys.index(k) for k in keys})
    assert first_occurrences(pack_keys(sorted({*keys}))) is None
