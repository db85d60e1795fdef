"""The disk's numbers for shapes are freed a few at a time, and by tenant."""

import numpy as np

from kvd.disk.shapes import NUMBERS, Shapes, entry_of
from kvd.geometry.model import space_of
from kvd.geometry.piece import Piece, frames_of
from kvd.system import turns
from tests.store.rig import model_of, of_tenant


def shape_of(tenant, number):
    space = space_of(of_tenant(tenant, model_of(8, f"{number}")), None)
    (frame,) = frames_of(space, space.whole, "HND", None)
    return (Piece(frame, 1, 1),)


def add_with_blocks(shapes, tenant, names):
    for name in names:
        if not (number := shapes.add(shape_of(tenant, name))):
            return
        shapes.blocks[number] += 2
        yield number


def test_a_full_header_gives_up_the_oldest_shapes_of_the_tenant_that_has_too_many():
    shapes = Shapes(2000 * len(entry_of(shape_of("red", 0)).deflated))
    blue = list(add_with_blocks(shapes, "blue", range(100)))
    red = list(add_with_blocks(shapes, "red", range(3000)))
    assert shapes.totals(np.full(NUMBERS, 3)) == {"blue": 600, "red": 6 * len(red)}
    doomed = turns.at_once(shapes.in_the_way_of(shape_of("blue", "new"), lambda _: 1 / 2))
    assert doomed == red[: len(doomed)] and 200 < len(doomed) < 300
    shapes.blocks[doomed] = 0
    left = len(blue) + len(red) - len(doomed)
    assert list(add_with_blocks(shapes, "blue", ["a long new name" * 20]))
    assert len(shapes.entries) > left + 1
    assert len(list(add_with_blocks(shapes, "blue", "bc"))) == 2
    assert len(shapes.entries) == left + 3
    assert shapes.totals(np.ones(NUMBERS)) == {"blue": 206, "red": 2 * (left - 100)}
