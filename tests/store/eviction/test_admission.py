"""What a full pool may leave out of a save, and what it may not."""

import pytest
import torch

import kvd
from kvd.bench.trace_baselines import s3_fifo_hits, slru_hits
from kvd.bench.workloads import generate
from kvd.geometry.model import space_of
from kvd.geometry.shard import wants_of
from kvd.protocol import wire
from kvd.store import pack_keys
from tests import blocks, oracle
from tests.daemons import Daemon
from tests.store.eviction.rig import BLOCK, MODEL, Rig, chain, model_of
from tests.store.eviction.test_shadows import hits_of

POOL, LONG = 512, 200
FIRST = POOL // 16  # new blocks that are always stored


def teach(lookup, save):
    """Fill a pool with chains that keep coming, among prompts that never do. Returns the former."""
    popular = [chain(32) for _ in range(POOL // 32)]
    for _ in range(12):
        for keys in [chain(100), *popular]:
            lookup(keys)
            save(keys)
    return popular


def taught(model=MODEL):
    rig = Rig(POOL)
    return rig, teach(lambda keys: rig.lookup(keys, model), lambda keys: rig.save(keys, model))


def missed(rig, model=MODEL, length=LONG):
    keys = chain(length)
    assert rig.lookup(keys, model) == 0
    return keys


def test_a_long_new_prompt_keeps_its_beginning_and_gets_in_when_it_comes_again():
    rig, popular = taught()
    keys, before = missed(rig), rig.store.declined
    rig.save(keys)
    assert rig.there(keys) == [True] * FIRST + [False] * (LONG - FIRST)
    assert rig.store.declined - before == LONG - FIRST
    assert sum(sum(rig.there(one)) for one in popular) == POOL - FIRST
    assert rig.lookup(keys) == FIRST
    rig.save(keys[FIRST:])
    assert rig.get(keys) == LONG


def test_ranks_layers_and_chunks_in_any_order_store_the_same_blocks():
    model = model_of(layers=2)
    rig, _ = taught(model)
    keys, before = missed(rig, model), rig.store.declined
    for rank, layer, order in (0, 0, 1), (1, 1, -1), (1, 0, 1), (0, 1, -1):
        for start in range(0, LONG, 25)[::order]:
            rig.save(keys[start : start + 25], model, (rank, 2), [layer])
    assert sum(rig.there(keys, model)) == rig.get(keys, model) == FIRST
    assert rig.store.declined - before == LONG - FIRST


def test_a_prompt_of_many_pools_counts_once_and_leaves_the_popular_blocks_their_worth():
    rig, popular = taught()
    keys, before = missed(rig, length=30 * POOL), rig.store.declined
    for _ in range(4):  # replicas
        rig.save(keys)
    # A few new blocks may pass for ghosts.
    assert rig.store.declined - before == pytest.approx(len(keys) - FIRST, abs=8)
    rig.save(missed(rig))
    assert sum(sum(rig.there(one)) for one in popular) >= POOL - 2 * FIRST


def test_a_prompt_too_long_to_be_noted_gets_no_hole():
    rig, _ = taught()
    keys = missed(rig, length=20000)
    with pytest.raises(kvd.PoolFull) as full:
        rig.save(keys)
    assert rig.get(keys) == full.value.stored == POOL


@pytest.mark.parametrize("other", [{"window": 8}, {"state": True}])
def test_a_window_or_a_state_follows_the_full_group(other):
    model = blocks.model_of("m", full=blocks.group_of(0), other=blocks.group_of(1, **other))
    rig, _ = taught()

    def request(keys):
        assert rig.lookup(keys, model) == 0
        rig.save(keys, model, group="full")
        rig.save(keys[model.needed(len(keys), "other").start :], model, group="other")

    request(chain(1))  # so that the pool knows the size of its blocks
    keys = chain(LONG)
    request(keys)
    assert not rig.store.find(space_of(model, "other"), pack_keys(keys)).any()
    request(keys)
    assert rig.lookup(keys, model) == LONG


@pytest.mark.parametrize("why", ["plain", "awaited", "retained", "disk", "unasked", "room"])
def test_nothing_is_declined(why):
    rig, popular = taught()
    keys, space = chain(LONG) if why == "unasked" else missed(rig), space_of(MODEL, None)
    if why == "awaited":
        rig.lease(keys, pending=True)
    elif why == "retained":
        rig.store.retained.count(space, pack_keys(keys), 1)
    elif why == "disk":
        rig.store.wait_for_disk()
    elif why == "room":
        rig.run(rig.store.remove([space], pack_keys([k for one in popular[:8] for k in one])))
    (rig.put if why == "plain" else rig.save)(keys)
    assert rig.get(keys) == LONG


def test_a_plain_put_stores_what_was_declined_and_another_rank_then_follows_it():
    rig, _ = taught()
    keys = missed(rig)
    rig.save(keys, tp=(0, 2))
    rig.put(keys, tp=(0, 2))
    rig.save(keys, tp=(1, 2))
    assert rig.get(keys) == LONG


def test_a_prompt_takes_the_room_of_blocks_that_are_worth_no_more():
    rig, _ = taught()
    rig.put(missed(rig))
    keys = missed(rig)
    rig.save(keys)
    assert rig.get(keys) == LONG


def test_a_tenant_gets_its_share_back_and_its_lookups_change_nothing_for_another():
    rig, _ = taught()
    rig.store.shares.set({"other": POOL * BLOCK // 2})
    theirs = wants_of(wire.model_from(wire.model_message(MODEL), "other"), ())
    keys = missed(rig)
    rig.run(rig.store.lookup(theirs, pack_keys(keys)))
    rig.save(keys)
    assert rig.get(keys) == FIRST
    rig.tenant = "other"
    for keys in chain(LONG), chain(LONG):  # the second takes the first's room
        rig.run(rig.store.lookup(theirs, pack_keys(keys)))
        rig.save(keys)
        assert rig.get(keys) == LONG


def test_saves_hit_more_than_plain_puts_and_no_less_than_the_rivals():
    requests = generate("one-offs", POOL, 1000, seed=3)
    best = max(slru_hits(requests, POOL), s3_fifo_hits(requests, POOL))
    assert hits_of(requests, POOL, Rig.save) > max(0.97 * best, hits_of(requests, POOL))


def test_a_daemon_copies_only_what_it_admits():
    """Two ranks save layer by layer, one of them through a staging area."""
    model = kvd.Model("m", block_tokens=4, layers=2, kv_heads=2, head_dim=128, dtype=torch.uint8)
    ranks = oracle.deployment(model, tp=2, page_count=LONG)
    ranks[1] = oracle.Worker(model, shard=ranks[1].shard, page_count=LONG, memory="cpu")
    kv = oracle.whole_kv(2, 4 * LONG - 1, 2, 128, torch.uint8)
    keys, tail = oracle.keys_and_tail(model, 4 * LONG - 1)
    pages = list(range(LONG))
    with Daemon(pool_size=POOL * BLOCK) as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        with oracle.Worker(model).attach(client) as cache:
            teach(
                lambda keys: client.lookup(model, keys),
                lambda keys: cache.put(keys, [0] * len(keys), may_decline=True).result(60),
            )
        for rank in ranks:
            rank.fill(kv, pages)
            rank.attach(client)

        def save(tail):
            for rank in ranks:
                for layer in 0, 1:
                    put = rank.cache.put(keys, pages, layers=[layer], tail=tail, may_decline=True)
                    put.result(60)

        declined = daemon.metric("kvd_declined_blocks_total")
        copied = daemon.metric("kvd_transfer_bytes_total", op="put")
        assert client.lookup(model, keys) == 0
        save(None)  # so that further layers may take the short way
        save(tail)
        assert daemon.metric("kvd_declined_blocks_total") - declined == LONG - FIRST
        assert daemon.metric("kvd_transfer_bytes_total", op="put") - copied == FIRST * BLOCK
        assert oracle.all_read(client, [oracle.Worker(model)], kv[:, :, : 4 * FIRST])
        assert client.lookup(model, keys) == FIRST
        save(tail)
        assert oracle.all_read(client, [oracle.Worker(model, page_count=LONG)], kv)
