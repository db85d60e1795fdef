"""A large slot needs one stretch of the pool: it gets one, or evicts nothing."""

import pytest

from tests.store.rig import KIB, MIB, Rig, model_of, numbered

MODEL = model_of(512 * KIB)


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
