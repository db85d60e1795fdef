"""Tenants borrow idle room, and get their own share back whatever the others do."""

import asyncio
import ctypes
import os
import random
from collections import Counter

import numpy as np
import pytest

import kvd
from kvd.geometry.model import space_of
from kvd.geometry.piece import frames_of
from kvd.geometry.shard import wants_of
from kvd.store import EventKind, Pool, Store, Writers, pack_keys
from kvd.store.pool_layout import usual_parts
from kvd.system import turns
from tests.store.rig import KIB, MIB, Rig, model_of, numbered, of_tenant

POOL = 4 * MIB
HALVES = {"red": POOL // 2, "blue": POOL // 2}


def model(tenant, kib, name="m"):
    return of_tenant(tenant, model_of(kib * KIB, name))


class Shared(Rig):
    """It fills each slot with bytes that depend on the block's name."""

    def __init__(self, shares, size=POOL, **options):
        super().__init__(size, **options)
        self.store.shares.set(shares)
        self.store.limit_retention(size // 2)

    def put(self, model, keys):
        write, slots, end = self.start_write(model, keys)
        for part in slots:
            for key, address in zip(keys, self.store.addresses(part.extents), strict=False):
                ctypes.memmove(int(address), content(model, key), part.frame.size)
        write.commit(slots)
        count = write.count
        end()
        return count

    def held(self, model, keys):
        """Those of the keys that are there. Their bytes must be right."""
        store, found = self.store, set()
        for run in store.survey(store.find(space_of(model, None), pack_keys(keys))):
            for key, extents in zip(keys[run.start : run.stop], run.extents, strict=True):
                for address in store.addresses(extents):
                    assert ctypes.string_at(int(address), size_of(model)) == content(model, key)
                    found.add(key)
        return found

    def stored(self):
        sizes = Counter()
        for space, (_, size) in self.store.stored().items():
            sizes[space.tenant] += size
        return sizes


def size_of(model):
    space = space_of(model, None)
    return space.bytes_of(space.whole)


def content(model, key):
    return random.Random(space_of(model, None).identity + key).randbytes(256) * (
        size_of(model) // 256
    )


def test_a_tenant_borrows_the_whole_pool_and_gives_half_back():
    rig, red, blue = Shared(HALVES), model("red", 16), model("blue", 16)
    assert rig.put(red, numbered(256)) == 256
    assert rig.put(blue, numbered(128)) == 128
    for start in range(1000, 3000, 100):
        rig.put(red, numbered(100, start))
        rig.put(model("", 16), numbered(100, start))
    assert len(rig.held(blue, numbered(128))) == 128
    assert +rig.stored() == HALVES
    assert rig.store.shares.evictions("blue") == 0


def test_the_operator_has_what_the_shares_leave():
    rig, own = Shared({"red": 3 * MIB}), model("", 16)
    rig.put(model("red", 16), numbered(256))
    assert rig.put(own, numbered(64)) == 64
    rig.put(model("red", 16), numbered(256, 1000))
    assert rig.lookup(own, numbered(64)) == 64


def test_borrowers_split_the_idle_room():
    rig = Shared({"red": MIB, "blue": MIB, "idle": 2 * MIB})
    for tenant in "red", "blue":
        for start in range(0, 1000, 10):
            rig.put(model(tenant, 16), numbered(10, start))
    assert all(abs(size - 2 * MIB) <= 16 * KIB for size in rig.stored().values())


@pytest.mark.parametrize("pending", [False, True])
def test_leases_stay_within_the_share(pending):
    rig, red = Shared(HALVES, lease_limit=1), model("red", 16)
    rig.put(red, numbered(256))
    keys = numbered(129, 1000 * pending)
    with pytest.raises(kvd.PoolFull, match="share of tenant red"):
        rig.lease(red, keys, pending=pending)
    rig.lease(red, keys[:128], pending=pending)
    rig.put(red, keys[:128])
    assert rig.put(model("blue", 16), numbered(128)) == 128
    assert rig.lease(model("blue", 16), numbered(128)).count == 128


def test_one_tenant_cannot_use_up_the_number_of_leases(monkeypatch):
    monkeypatch.setattr("kvd.store.leases.MAX_LEASES", 9)
    rig = Shared(HALVES)
    for tenant in HALVES:
        for _ in range(3):
            last = rig.lease(model(tenant, 16), numbered(1))
        with pytest.raises(kvd.PoolFull, match="3 leases"):
            rig.lease(model(tenant, 16), numbered(1))
    rig.leases.release(last.id)
    rig.lease(model("blue", 16), numbered(1))


def test_a_smaller_share_ends_the_newest_leases():
    rig, red = Shared(HALVES, lease_limit=1), model("red", 16)
    rig.put(red, numbered(128))
    leases = [rig.lease(red, numbered(32, start)) for start in range(0, 128, 32)]
    rig.store.shares.set({"red": MIB, "blue": 3 * MIB})
    rig.leases.fit_to_shares()
    assert [lease.ended.is_set() for lease in leases] == [False, False, True, True]
    assert rig.put(model("blue", 16), numbered(192)) == 192


@pytest.mark.parametrize("meanwhile", ["release", "grant", "cancelled grant"])
def test_a_smaller_share_ends_no_lease_for_one_that_is_coming_or_going(monkeypatch, meanwhile):
    monkeypatch.setattr(turns, "STEP", 2)
    rig, red = Shared(HALVES, lease_limit=1), model("red", 16)
    rig.put(red, numbered(128))
    kept = [rig.lease(red, numbered(32, start)) for start in (0, 32)]
    wants, keys = wants_of(red, ()), pack_keys(numbered(64, 64))

    async def shrink():
        call = asyncio.create_task(rig.leases.grant(red, wants, keys))
        if meanwhile == "release":
            call = asyncio.create_task(rig.leases.release_in_turns((await call).id))
        while rig.leases.leased_bytes != 3 * MIB // 2:
            await asyncio.sleep(0)
        rig.store.shares.set({"red": MIB, "blue": 3 * MIB})
        rig.leases.fit_to_shares()
        if meanwhile == "cancelled grant":
            call.cancel()
        return (await asyncio.gather(call, return_exceptions=True))[0]

    outcomes = {"release": type(None), "grant": kvd.PoolFull}
    assert type(rig.run(shrink())) is outcomes.get(meanwhile, asyncio.CancelledError)
    assert list(rig.leases.live.values()) == kept and rig.leases.leased_bytes == MIB
    assert rig.put(model("blue", 16), numbered(192)) == 192


def test_large_blocks_get_their_share_though_every_other_small_one_is_leased():
    rig, red, blue = Shared(HALVES, lease_limit=1), model("red", 2), model("blue", 512)
    keys = numbered(2048)
    rig.put(red, keys)
    rig.lease(red, keys[::2])
    listener = rig.store.listen(lambda: None)
    assert rig.put(blue, numbered(4)) == 4
    assert rig.held(red, keys) == set(keys[::2])
    assert len(rig.held(blue, numbered(4))) == 4
    # The disk's writer must hear of each block that has moved.
    told = [b.kinds for b in listener.read() if b.space.tenant == "red"]
    assert (np.concatenate(told) == EventKind.STORED).sum() >= 500


def test_a_block_that_is_being_copied_stays_where_it_is():
    rig, red, keys = Shared(HALVES), model("red", 16), numbered(256)
    rig.put(red, keys)
    store, space = rig.store, space_of(red, None)
    rig.lease(red, keys[::4])
    with store.hold(space, store.find(space, pack_keys(keys[::64]))) as hold:
        before = store.addresses(store.survey(hold.rows)[0].extents)
        assert rig.put(model("blue", 256), numbered(4)) == 4
        assert (store.addresses(store.survey(hold.rows)[0].extents) == before).all()


def test_slots_that_hang_stay_within_the_share():
    rig, red = Shared(HALVES), model("red", 16)
    for start in 0, 1000:
        write, _, end = rig.start_write(red, numbered(200, start), private=True)
        write.quarantine()
        end()
    assert rig.store.usage().quarantined == POOL // 2
    rig.put(red, numbered(100, 2000))
    with pytest.raises(kvd.PoolFull):
        rig.lease(red, numbered(1, 2000))
    assert rig.put(model("blue", 16), numbered(128)) == 128


def test_rows_without_bytes_leave_rows_for_the_others(monkeypatch):
    monkeypatch.setattr("kvd.store.pool_layout.MAX_KEYS", 300)
    rig, blue = Shared(HALVES), model("blue", 2)
    rig.put(blue, numbered(500))
    with rig.store.hold_or_create(space_of(model("red", 2), None), pack_keys(numbered(5000))):
        assert rig.put(blue, numbered(524, 500)) == 524
    assert rig.lookup(blue, numbered(1024)) == 1024


def test_a_flood_of_names_costs_only_its_own_tenant(monkeypatch):
    monkeypatch.setattr("kvd.store.index.catalog._CAPACITY", 30_000)
    rig, kept = Shared(HALVES), [model("blue", 2, f"kept {n}") for n in range(10)]
    for one in kept:
        rig.put(one, [b"key"])
    for n in range(200):
        assert rig.put(model("red", 2, f"flood {n}"), [b"key"]) == 1
    with pytest.raises(kvd.PoolFull, match="can name"):
        for n in range(200):
            rig.lease(model("red", 2, f"leased {n}"), [b"key"], pending=True)
    assert all(rig.lookup(one, [b"key"]) for one in kept)
    assert rig.put(model("blue", 2, "new"), [b"key"]) == 1


def test_copies_that_overlap_without_end_give_borrowed_room_back():
    async def run():
        store = Store(Pool(POOL))
        store.shares.set(HALVES)
        writers = Writers(store)

        async def put(model, keys):
            space = space_of(model, None)
            (frame,) = frames_of(space, space.whole, "HND", None)
            async with writers.write(space, pack_keys(keys), [space.whole]) as write:
                async with writers.turn(write):
                    slots = await write.reserve(0, len(keys), [(frame, space.whole.layers)], 1)
                await asyncio.sleep(0.005)
                write.commit(slots)
                return write.count

        async def flood(first):
            for start in range(first, first + 10**6, 64):
                await put(model("red", 16), numbered(64, start))

        floods = [asyncio.create_task(flood(n * 10**6)) for n in range(8)]
        while store.shares.account("red")["pinned"] < POOL // 2048:
            await asyncio.sleep(0)
        for start in range(0, 128, 32):
            assert await put(model("blue", 16), numbered(32, start)) == 32
        assert not any(task.done() for task in floods)
        assert store.shares.evictions("blue") == 0

    asyncio.run(run())


def test_a_restart_keeps_whose_blocks_they_are():
    fd = os.memfd_create("pool")
    os.ftruncate(fd, usual_parts(POOL).end)
    rig, red, blue = Shared(HALVES, fd=fd), model("red", 2), model("blue", 256)
    rig.put(red, numbered(2048))
    rig.lease(red, numbered(2048)[::4])
    rig.put(blue, numbered(8))
    before = rig.held(red, numbered(2048))
    rig = Shared(HALVES, fd=fd)
    assert rig.stored() == HALVES and rig.held(red, numbered(2048)) == before
    rig.put(red, numbered(3000, 5000))
    assert len(rig.held(blue, numbered(8))) == 8
    rig = Shared({}, fd=fd)  # the tenants have left
    assert rig.put(model("", 16), numbered(256)) == 256
    os.close(fd)


@pytest.mark.parametrize("seed", range(6))
def test_no_step_takes_from_a_share_or_refuses_it(seed):
    rng, shares = random.Random(seed), {"red": 2 * MIB, "blue": MIB, "green": MIB // 2}
    rig, shares = Shared(shares, lease_limit=1), shares | {"": MIB // 2}
    models = [model(tenant, kib) for tenant in shares for kib in (2, 6, 34, 200)]
    there, leases, fresh = {one: set() for one in models}, [], 0
    for step in range(120):
        one, action, before = rng.choice(models), rng.random(), rig.stored()
        space, known = space_of(one, None), sorted(there[one])
        some = rng.sample(known, rng.randint(0, len(known)))
        actor, is_due = space.tenant, False
        if action < 0.6:
            keys = numbered(rng.randint(1, rng.choice([256 * KIB, 2 * MIB]) // size_of(one)), fresh)
            fresh, count = fresh + len(keys), rig.put(one, keys)
            is_due = before[actor] + len(keys) * size_of(one) <= shares[actor] * 15 // 16
            assert count == len(keys) or not is_due
            there[one] |= set(keys[:count])
        elif action < 0.8 and some:
            lease = rig.lease(one, some, partial=True)
            leases.append((lease, one, set(some[: lease.count])))
        elif action < 0.87 and leases:
            rig.leases.release(leases.pop(rng.randrange(len(leases)))[0].id)
        elif action < 0.94 and some:
            rig.store.retained.count(space, pack_keys(some), 1)
            rig.store.mark_retained(space, pack_keys(some))
        elif some and not any(leased is one for _, leased, _ in leases):
            rig.remove(one, some)
        after, lost = rig.stored(), Counter()
        for other, keys in there.items():
            space, listed = space_of(other, None), sorted(keys)
            if step % 20 == 19:
                rig.held(other, listed)
            found = rig.store.find(space, pack_keys(listed))
            there[other] = {key for key, row in zip(listed, found, strict=True) if row}
            if there[other] != keys:
                lost[space.tenant] = max(lost[space.tenant], size_of(other))
        for tenant, largest in lost.items():
            # Only a block that reached over the share may have gone.
            assert after[tenant] + largest > shares[tenant] if tenant != actor else not is_due
        assert all(keys <= there[leased] for _, leased, keys in leases)
        for tenant in shares:
            account = rig.store.shares.account(tenant)
            assert account["used"] * 2048 == after[tenant] and not account["empty"]
            assert account["pinned"] == account["leased"] <= account["share"]
