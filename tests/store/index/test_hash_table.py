"""No choice of keys makes the index slow, since one tenant could stall all the others with it."""

import numpy as np

from kvd.geometry.model import space_of
from kvd.store import Ranking, pack_keys
from tests.store.rig import KIB, MIB, Rig, model_of


def stirred(word):
    word = word * 0x9E3779B97F4A7C15 % 2**64
    return word ^ word >> 29


def colliding(count):
    """Keys that have one hash in the first space, if that has no secret."""
    words = ((0, n, stirred(stirred(1 << 40) ^ n), 0) for n in range(count))
    return [np.array(key, "<u8").tobytes() for key in words]


def test_keys_that_were_made_to_collide_spread_over_the_pools_buckets():
    rig, model = Rig(MIB), model_of(2 * KIB)
    assert rig.put(model, colliding(256)) == rig.lookup(model, colliding(256)) == 256
    assert rig.store._index.catalog.find(space_of(model, None)) == 1
    assert np.count_nonzero(rig.store._index.tables.buckets) > 64


def test_they_spread_over_the_disks_too():
    ranking = Ranking(300, 300, 1, ())
    ranking.prepare(1, space_of(model_of(2 * KIB), None))
    assert ranking.admit(1, pack_keys(colliding(256)), 0).all()
    assert np.count_nonzero(ranking._tables.buckets) > 64
