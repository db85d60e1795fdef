import random
from collections import Counter

from kvd.geometry.model import space_of
from kvd.store import RetainedKeys, pack_keys
from tests.store.rig import KIB, Rig, model_of, numbered

MODEL = model_of(16 * KIB)
SPACE = space_of(MODEL, None)


def test_counts_agree_with_a_counter_in_a_crowded_table(monkeypatch):
    monkeypatch.setattr(RetainedKeys, "MAX_BLOCKS", 32)
    retained, expected, rng, keys = RetainedKeys(), Counter(), random.Random(0), numbered(60)
    for _ in range(2000):
        key = rng.choice(keys)
        change = -1 if expected[key] and rng.random() < 0.7 else 1
        expected[key] += change
        retained.count(SPACE, pack_keys([key]), change)
        assert retained.blocks == len(+expected)
        assert retained.has(SPACE, pack_keys(keys)).tolist() == [expected[k] > 0 for k in keys]
    assert not retained.has(space_of(model_of(16 * KIB, "other"), None), pack_keys(keys)).any()


def test_blocks_that_outgrow_the_limit_are_not_spared():
    """Overlapping pieces can make a block larger than the size that its retention was charged."""
    rig, keys = Rig(64 * 16 * KIB), numbered(40)
    rig.store.limit_retention(16 * 16 * KIB)
    rig.store.retained.count(SPACE, pack_keys(keys), 1)
    rig.put(MODEL, keys)
    for start in range(100, 400, 10):
        rig.put(MODEL, numbered(10, start))
    assert rig.store.has_whole(SPACE, pack_keys(keys)).sum() == 16
    rig.remove(MODEL, keys)
    assert rig.store.shares.account("")["retained"] == 0


def test_large_blocks_fit_where_every_other_block_is_retained():
    """There are more gaps than a search for room beside retained blocks goes through."""
    rig, keys = Rig(10_000 * 2 * KIB), numbered(10_000)
    small, retained = model_of(2 * KIB), pack_keys(keys[::2])
    rig.store.limit_retention(rig.store.capacity // 2)
    rig.store.retained.count(space_of(small, None), retained, 1)
    rig.put(small, keys)
    assert rig.put(MODEL, numbered(10)) == 10
    assert rig.store.has_whole(space_of(small, None), retained).sum() == 5000 - 10 * 4
