"""What eviction promises, whatever it has learnt."""

import itertools
import random
import time
from contextlib import suppress

import pytest

import kvd
from tests.store.eviction.rig import MODEL, Rig, chain, model_of


def is_prefix(there):
    return there == sorted(there, reverse=True)


def heated(pool, chains, length=16):
    """A pool, and chains in it that four requests have asked for."""
    rig, hot = Rig(pool), [chain(length) for _ in range(chains)]
    for keys in hot * 4:
        rig.request(keys)
    return rig, hot


@pytest.mark.parametrize("pool", [4, 24, 200, 1000])
def test_untouched_chains_go_oldest_first_and_tail_first(pool):
    rig, rng, order = Rig(pool), random.Random(pool), []
    while len(order) < 10 * pool:
        keys = chain(rng.randint(1, pool // 4))
        rig.request(keys)
        order = keys + order
        assert rig.there(order[: 2 * pool]) == [i < pool for i in range(len(order[: 2 * pool]))]


@pytest.mark.parametrize("pool", [4, 64, 400])
@pytest.mark.parametrize("read", [Rig.lookup, Rig.get, lambda rig, k: rig.release(rig.lease(k))])
def test_a_chain_that_was_just_read_outlives_one_that_was_not(pool, read):
    rig, (first, second, third) = Rig(pool), (chain(pool // 2) for _ in range(3))
    rig.put(first)
    rig.put(second)
    read(rig, first)
    rig.put(third)
    assert all(rig.there(first + third)) and not any(rig.there(second))


@pytest.mark.parametrize("chunk", [1, 5, 1000])
def test_what_is_left_of_any_chain_is_a_prefix(chunk):
    rig, rng, chains = Rig(150), random.Random(chunk), [[]]
    for _ in range(120):
        older = rng.choice(chains[-20:])
        keys = older[: rng.randint(0, 30)] + chain(rng.randint(1, 12))
        for start in range(rig.lookup(keys), len(keys), chunk):
            rig.put(keys[start : start + chunk])
        chains.append(keys)
        assert all(rig.there(keys)) and all(is_prefix(rig.there(c)) for c in chains[-30:])


def test_a_lookup_joins_chunks_that_were_put_before_it():
    rig, keys = Rig(64), chain(48)
    for start in range(0, 48, 8):
        rig.put(keys[start : start + 8])
    rig.lookup(keys)
    rig.get(keys[40:])
    rig.put(chain(40))
    assert rig.there(keys) == [True] * 24 + [False] * 24


def test_a_chain_that_outgrows_the_pool_in_chunks_keeps_its_beginning():
    rig, keys = Rig(64), chain(160)
    rig.lookup(keys)
    for start in range(0, 160, 8):
        rig.put(keys[start : start + 8])
    assert rig.lookup(keys) == 56


@pytest.mark.parametrize("pool", [64, 2048])
def test_what_was_just_put_stays_in_a_pool_of_hot_blocks(pool):
    rig, _ = heated(pool, 16, pool // 16)
    for length in (1, pool // 16, pool // 3):
        first, second = chain(length), chain(length)
        rig.put(first)
        rig.put(second)
        assert rig.get(first) == rig.get(second) == length


@pytest.mark.parametrize(("pool", "length"), [(128, 6), (1024, 12), (1024, 50), (4096, 150)])
def test_a_scan_does_not_flush_shared_prefixes(pool, length):
    rig, hot = heated(pool, 8, length)
    rig.scan(12 * pool, pool // 16)
    assert all(all(rig.there(keys)) for keys in hot)


def many_touches(rig, keys):
    rig.lookup(keys)
    for rank in (0, 1) * 3:
        rig.put(keys, tp=(rank, 2))
    rig.lookup(keys)
    lease = rig.lease(keys)
    for rank in (0, 1) * 3:
        rig.get(keys, tp=(rank, 2))
    rig.release(lease)


def hand_off(rig, keys):
    rig.put(keys)
    lease = rig.lease(keys)
    rig.get(keys[: rig.lookup(keys)])
    rig.release(lease)


def slow_hand_off(rig, keys):
    lease = rig.lease(keys, pending=True)
    rig.put(keys)
    rig.scan(128, 32)
    rig.get(keys[: rig.lookup(keys)])
    rig.release(lease)


@pytest.mark.parametrize("touch", [many_touches, hand_off, slow_hand_off])
def test_one_request_and_its_hand_off_are_no_sign_of_reuse(touch):
    rig, hot = heated(256, 4)
    once = chain(16)
    touch(rig, once)
    rig.scan(256)
    assert not any(rig.there(once)) and all(all(rig.there(keys)) for keys in hot)


def test_a_block_waits_for_its_other_rank_but_not_for_ever():
    rig, _ = heated(1024, 64)
    late, never = chain(32), chain(32)
    rig.put(late, tp=(0, 2))
    rig.put(never, tp=(0, 2))
    rig.scan(64)
    rig.put(late, tp=(1, 2))
    assert rig.lookup(late) == 32
    for _ in range(16):
        assert rig.lookup(never) == 0
        rig.scan(128, 64)
    assert not any(rig.there(never))


@pytest.mark.parametrize(
    ("model", "parts"),
    [
        (MODEL, [{"tp": (rank, 2)} for rank in range(2)]),
        (model_of(layers=2), [{"layers": range(layer, layer + 1)} for layer in range(2)]),
    ],
    ids=["ranks", "layers"],
)
def test_an_unfinished_block_outlasts_finished_ones_and_its_rest_is_no_reuse(model, parts):
    rig, hot = heated(1024, 56)
    turns, finished, late = itertools.cycle(hot), chain(16), chain(16)

    def go_on(requests):
        for keys in itertools.islice(turns, requests):
            rig.request(keys)
            rig.scan(16)

    go_on(300)
    for part in parts:
        rig.put(finished, model, **part)
    rig.put(late, model, **parts[0])
    go_on(20)
    assert not any(rig.there(finished, model)) and all(rig.there(late, model))
    rig.put(late, model, **parts[1])
    go_on(20)
    assert not any(rig.there(late, model))


def test_a_node_that_sees_only_some_ranks_stops_waiting_for_the_others():
    rig, _ = heated(256, 4)
    for _ in range(64):
        rig.put(chain(16), tp=(0, 2))
    hot = [chain(16) for _ in range(24)]  # three quarters of the pool
    for keys in hot * 4:
        rig.put(keys, tp=(0, 2))
    for _ in range(64):
        rig.put(chain(16), tp=(0, 2))
    assert all(all(rig.there(keys)) for keys in hot)


WHOLE, RANK = {}, {"tp": (0, 2)}
STAGES = [{"layers": range(layer, layer + 1)} for layer in range(2)]


@pytest.mark.parametrize(
    ("few", "many"), [([WHOLE], STAGES), ([RANK, WHOLE], [WHOLE])], ids=["stages", "overlap"]
)
def test_a_whole_block_waits_for_nothing_whatever_its_pieces(few, many):
    (rig, hot), model = heated(256, 8), model_of(layers=2)
    for _ in range(32):
        for keys, parts in (chain(1), few), (chain(16), many):
            for part in parts:
                rig.put(keys, model, **part)
    assert all(all(rig.there(keys)) for keys in hot)


def test_reads_of_a_whole_block_do_not_keep_a_node_waiting_for_ranks_that_never_come():
    rig, whole = Rig(256), chain(1)
    rig.put(whole)

    def go_on():
        for _ in range(64):
            rig.put(chain(16), tp=(0, 2))
            assert rig.get(whole, tp=(0, 2)) == 1

    go_on()
    hot = [chain(16) for _ in range(16)]  # half of the pool
    for keys in hot * 4:
        rig.put(keys, tp=(0, 2))
        rig.get(keys, tp=(0, 2))
        rig.get(whole)
    go_on()
    assert all(all(rig.there(keys)) for keys in hot)


def test_other_ranks_puts_are_no_hits_and_a_small_pool_waits_for_them():
    rig, prompts = Rig(512), [chain(8) for _ in range(300)]
    for ahead, behind in zip(prompts[1:], prompts, strict=False):
        rig.put(ahead, tp=(0, 2))
        assert behind is prompts[0] or all(rig.there(behind))
        rig.put(behind, tp=(1, 2))
    assert rig.store._index.policy.state["hits"][0].max() < 8  # a key may pass for a ghost


def test_it_learns_to_wait_for_a_rank_that_is_always_late():
    rig, _ = heated(1024, 64)
    prompts, whole = [chain(32) for _ in range(100)], []
    for ahead, behind in zip(prompts[12:], prompts, strict=False):
        rig.put(ahead, tp=(0, 2))
        rig.put(behind, tp=(1, 2))
        whole.append(rig.lookup(behind) == 32)
    assert all(whole[-30:])


@pytest.mark.parametrize("group", [{"window": 4}, {"state": True}])
def test_a_window_or_a_state_does_not_keep_its_parents(group):
    rig, model, keys = Rig(64), model_of(**group), chain(32)
    for rank in range(2):
        rig.put(keys, model, (rank, 2))
    for _ in range(8):
        assert rig.lookup(keys, model) == 32
        rig.scan(16)
    assert not any(rig.there(keys[:27], model))


def test_a_pool_full_of_pinned_blocks_gives_up_the_rest_and_later_those():
    rig, parents, leased = Rig(64), chain(16), chain(40)
    rig.put(parents + leased)
    lease = rig.lease(leased)
    rig.put(chain(24))
    with pytest.raises(kvd.PoolFull):
        rig.put(chain(25))
    assert all(rig.there(leased))
    rig.release(lease)
    rig.put(chain(64))
    assert not any(rig.there(leased))


@pytest.mark.parametrize("seed", range(3))
def test_keys_in_any_order_leave_no_block_stuck(seed):
    """Keys need not form chains: a block may come before and after another, or twice."""
    rig, rng, keys, leases = Rig(48), random.Random(seed), chain(40), []
    models = [MODEL, MODEL, model_of("large", 3), model_of(window=2)]
    for _ in range(400):
        some, model = rng.choices(keys, k=rng.randint(1, 6)), rng.choice(models)
        with suppress(kvd.PoolFull):
            rng.choice([rig.put, rig.put, rig.get, rig.lookup])(some, model)
            leases += [rig.lease(some, rng.random() < 0.5)] if rng.random() < 0.1 else []
        if len(leases) > 2:
            rig.release(leases.pop(0))
    for lease in leases:
        rig.release(lease)
    # Chains that are reused push out all the rest, without ever needing the whole pool at once.
    fresh = [chain(4) for _ in range(12)]
    for one in fresh * 40:
        rig.request(one)
    assert not any(any(rig.there(keys, model)) for model in models)


def test_evicted_blocks_are_counted_by_their_age_in_seconds(monkeypatch):
    rig, start = Rig(16), time.monotonic_ns() + 10**12
    for seconds, count in ((0, 16), (5, 6), (100, 10)):
        monkeypatch.setattr(time, "monotonic_ns", lambda at=start + seconds * 10**9: at)
        rig.put(chain(count))
    buckets, total = rig.store.evicted_ages()
    assert [dict(buckets)[bound] for bound in ("4", "8", "64", "128", "+Inf")] == [0, 6, 6, 16, 16]
    assert total == pytest.approx(6 * 5 + 10 * 100)
