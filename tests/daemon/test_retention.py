"""`client.retain` and `client.unretain`, against a real daemon with a pool of 128 blocks."""

import asyncio
import itertools
import random

import pytest

import kvd
from kvd.daemon.retention import Retentions
from kvd.geometry.model import space_of
from kvd.protocol import wire
from kvd.store import pack_keys
from kvd.system import turns
from kvd.v1 import kvd_pb2 as pb
from tests.blocks import BLOCK, group_of, keys_of, model_of, put
from tests.daemons import Daemon, wait_until
from tests.store.rig import Rig

MODEL = model_of("m")
_floods = itertools.count()


@pytest.fixture(scope="module")
def small():
    with Daemon(pool_size=128 * BLOCK) as daemon:
        yield daemon
        assert "Traceback" not in daemon.log


@pytest.fixture
def daemon(small):
    small.clear()
    assert small.metric("kvd_retentions") == retained(small) == 0
    return small


def retained(daemon):
    return daemon.metric("kvd_retained_bytes", tier="pool") / BLOCK


def flood(daemon, client, model=MODEL, length=16):
    """Three pools' worth of prompts that are used again, and so are worth more than others."""
    for _ in range(3 * 128 * BLOCK // (length * model.groups["default"].head_dim * 2)):
        keys = keys_of(f"flood-{next(_floods)}", length)
        put(daemon, model, keys)
        assert client.lookup(model, keys) == length


def test_retained_blocks_outlast_others_until_the_last_retention_ends(daemon, client):
    early, late, plain = (keys_of(label, 16) for label in ("early", "late", "plain"))
    put(daemon, MODEL, early + plain)
    assert client.retain(MODEL, early, "a") == client.retain(MODEL, late, "a") == 16
    assert client.retain(MODEL, early[:8], "b") == 8
    assert retained(daemon) == 32
    flood(daemon, client)
    put(daemon, MODEL, late)
    flood(daemon, client)
    assert [client.lookup(MODEL, keys) for keys in (early, late, plain)] == [16, 16, 0]
    client.unretain(model_of("another"), "b")
    client.unretain(MODEL, "a")
    put(daemon, MODEL, keys_of("large", 120))
    assert [client.lookup(MODEL, keys) for keys in (early, late)] == [8, 0]
    assert retained(daemon) == 8


def test_time_ends_a_retention_and_a_renewal_never_shortens_it(daemon, client):
    long, short = keys_of("long", 4), keys_of("short", 8)
    put(daemon, MODEL, long + short)
    client.retain(MODEL, long, "long", ttl=3600)
    client.retain(MODEL, long, "long", ttl=0.001)
    client.retain(MODEL, short, "short", ttl=0.05)
    wait_until(lambda: daemon.metric("kvd_retentions") == 1)
    put(daemon, MODEL, keys_of("large", 124))
    assert [client.lookup(MODEL, keys) for keys in (long, short)] == [4, 0]


def test_no_client_gets_more_than_half_the_pool(daemon, client):
    refused = daemon.metric("kvd_retentions_refused_total", tier="pool")
    chains, counts = [keys_of(f"chain-{number}", 24) for number in range(6)], []
    for keys, id in zip(chains, "aabcad", strict=True):
        put(daemon, MODEL, keys)
        counts.append(client.retain(MODEL, keys, id))
    assert counts == [24, 24, 16, 0, 0, 0]
    assert client.retain(MODEL, chains[0] * 2, "shares its blocks") == 48
    assert retained(daemon) == daemon.metric("kvd_retention_limit_bytes") / BLOCK == 64
    assert daemon.metric("kvd_retentions_refused_total", tier="pool") - refused == 4
    flood(daemon, client, length=64)
    assert [client.lookup(MODEL, keys) for keys in chains] == [24, 24, 16, 0, 0, 0]


def test_retained_blocks_give_way_to_a_put_and_a_hand_off_tail_first(daemon, client):
    keys, handed = keys_of("kept", 64), keys_of("handed", 100)
    put(daemon, MODEL, keys)
    assert client.retain(MODEL, keys, "a") == 64
    with client.lease(MODEL, handed, pending=True):
        for rank in range(2):
            put(daemon, MODEL, handed, tp=(rank, 2))
        assert client.lookup(MODEL, handed) == 100
    assert client.lookup(MODEL, keys) == 28
    put(daemon, MODEL, keys_of("all", 128))


def test_a_large_block_does_not_take_a_retained_neighbour(daemon, client):
    keys = keys_of("block", 128)
    for key in keys[64:] + keys[:64]:
        put(daemon, MODEL, [key])
    scattered = keys[64::2]
    assert client.retain(MODEL, scattered, "a") == 32
    flood(daemon, client, model_of("large", 4 * BLOCK), length=2)
    assert client.lookup(MODEL, scattered) == 32


def test_a_hybrid_keeps_the_states_that_are_there_and_the_last(daemon, client):
    model = model_of("hybrid", full=group_of(0), state=group_of(1, state=True))
    keys = keys_of("block", 20)
    put(daemon, model, keys, "full")
    put(daemon, model, keys[9:10], "state", tp=(0, 2))
    put(daemon, model, keys[9:10], "state", tp=(1, 2))
    assert client.retain(model, keys, "a") == 20
    assert retained(daemon) == 22
    put(daemon, model, keys[19:], "state", tp=(0, 2))
    put(daemon, model, keys[19:], "state", tp=(1, 2))
    flood(daemon, client)
    assert [client.lookup(model, keys[:count]) for count in (19, 20)] == [10, 20]


def test_locate_is_no_use(daemon, client):
    asked, looked_up = keys_of("asked", 32), keys_of("looked up", 32)
    put(daemon, MODEL, looked_up)
    put(daemon, MODEL, asked)
    put(daemon, MODEL, keys_of("newer", 64))
    client.lookup(MODEL, looked_up)
    assert all(client.locate(MODEL, asked)["pool"]["default"])
    put(daemon, MODEL, keys_of("newest", 32))
    assert [client.lookup(MODEL, keys) for keys in (asked, looked_up)] == [0, 32]


@pytest.mark.parametrize(
    "change", [{"id": ""}, {"id": "x" * 257}, {"ttl": 0}, {"ttl": 3601}, {"ttl": float("nan")}]
)
def test_bad_ids_and_times(daemon, client, change):
    arguments, (cause,) = {"keys": [b"key"], "id": "a"} | change, change
    with pytest.raises(kvd.InvalidRequest, match=cause):
        client.retain(MODEL, **arguments)
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        daemon.call("Retain", pb.RetainRequest(model=wire.model_message(MODEL), **arguments))


def retain_in(rig, retentions, model, keys, id, ttl=1.0):
    return rig.run(retentions.retain(model, pack_keys(keys), id, ttl))


def test_retentions_with_one_deadline_end_in_turns_and_can_be_renewed_meanwhile():
    rig, keys = Rig(128 * BLOCK), keys_of("block", 40)
    retentions = Retentions({"pool": rig.store})
    for key in keys:
        retain_in(rig, retentions, MODEL, [key], key.decode())
    rig.wait(2)
    assert 30 < rig.store.retained.blocks < 40
    left = rig.store.retained.has(space_of(MODEL, None), pack_keys(keys))
    renewed = [key for key, there in zip(keys, left, strict=True) if there][::4]
    for key in renewed:
        retain_in(rig, retentions, MODEL, [key], key.decode())
    for _ in keys:
        rig.wait(0)
    left = rig.store.retained.has(space_of(MODEL, None), pack_keys(keys))
    assert left.tolist() == [key in renewed for key in keys]


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_each_tier_takes_what_fits_in_its_own_share(monkeypatch, step):
    monkeypatch.setattr(turns, "STEP", step)
    small, large, keys = Rig(32 * BLOCK), Rig(128 * BLOCK), keys_of("block", 50)
    retentions = Retentions({"pool": small.store, "disk": large.store})
    assert retain_in(small, retentions, MODEL, keys, "a") == 50
    assert [rig.store.retained.blocks for rig in (small, large)] == [16, 50]
    small.run(retentions.end(MODEL, "a"))
    assert [rig.store.retained.blocks for rig in (small, large)] == [0, 0]


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_long_chain_goes_in_steps_and_leaves_nothing_if_it_is_ended_meanwhile(
    monkeypatch, cancelled
):
    monkeypatch.setattr(turns, "STEP", 4)
    rig, keys = Rig(128 * BLOCK), keys_of("block", 50)
    retentions = Retentions({"pool": rig.store})

    async def interrupt():
        call = asyncio.create_task(retentions.retain(MODEL, pack_keys(keys), "a", 1.0))
        while not rig.store.retained.blocks:
            await asyncio.sleep(0)
        assert rig.store.retained.blocks == 4
        if cancelled:
            call.cancel()
        await retentions.end(MODEL, "a")
        await asyncio.wait([call])

    rig.run(interrupt())
    assert rig.store.retained.blocks == retentions.retained_bytes()["pool"] == 0


def test_long_chains_that_come_together_share_the_room_and_count_a_key_once(monkeypatch):
    monkeypatch.setattr(turns, "STEP", 4)
    rig, first, second = Rig(128 * BLOCK), keys_of("first", 40), keys_of("second", 40)
    retentions = Retentions({"pool": rig.store})

    async def together():
        calls = [(first[:30] * 2, "a"), (first, "a"), (second, "b")]
        return await asyncio.gather(
            *(retentions.retain(MODEL, pack_keys(k), id, 1) for k, id in calls)
        )

    assert (rig.run(together()), rig.store.retained.blocks) == ([60, 40, 24], 64)
    rig.run(retentions.end(MODEL, "a"))
    assert rig.store.retained.blocks == 24


def test_a_window_that_lies_across_two_steps_is_retained_whole(monkeypatch):
    monkeypatch.setattr(turns, "STEP", 4)
    rig, keys = Rig(128 * BLOCK), keys_of("block", 22)
    model = model_of("window", default=group_of(window=6))
    assert retain_in(rig, Retentions({"pool": rig.store}), model, keys, "a") == 22
    assert rig.store.retained.has(space_of(model, None), pack_keys(keys[-6:])).all()


@pytest.mark.parametrize("seed", range(10))
def test_a_long_hybrid_chain_is_cut_where_the_most_keys_fit(monkeypatch, seed):
    def taken(count):
        """A window keeps a block more than it needs."""
        return 2 * count - len({*keys[: max(count - 7, 0)]} - {*there})

    monkeypatch.setattr(turns, "STEP", 4)
    model = model_of("hybrid", full=group_of(0), window=group_of(1, window=6))
    rig, keys = Rig(128 * BLOCK), keys_of("block", 60)
    rig.put(model, there := random.Random(seed).sample(keys, 2 * seed + 1), group="window")
    count = retain_in(rig, Retentions({"pool": rig.store}), model, keys, "a")
    assert count == max(count for count in range(61) if taken(count) <= 64)
    assert rig.store.retained.blocks == taken(count)


def test_an_end_that_is_cancelled_is_over_before_the_next_retention_counts_its_room(monkeypatch):
    monkeypatch.setattr(turns, "STEP", 4)
    rig, shared = Rig(128 * BLOCK), keys_of("shared", 56)
    old, new = keys_of("old", 8), keys_of("new", 8)
    retentions = Retentions({"pool": rig.store})
    retain_in(rig, retentions, MODEL, shared, "stays")

    async def interrupt(delay):
        assert await retentions.retain(MODEL, pack_keys(old + shared), "ends", 1.0) == 64
        call = asyncio.create_task(retentions.end(MODEL, "ends"))
        for _ in range(delay):
            await asyncio.sleep(0)
        call.cancel()
        return await retentions.retain(MODEL, pack_keys(old + new), "next", 1.0)

    for delay in range(1, 18):
        assert (rig.run(interrupt(delay)), rig.store.retained.blocks) == (8, 64)
        rig.run(retentions.end(MODEL, "next"))
