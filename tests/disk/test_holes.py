"""The free ranges, against a set of numbers."""

import random

import numpy as np
import pytest

from kvd.disk.holes import Holes


def lowest(free, width, most):
    starts = []
    for start in sorted(free):
        if len(starts) < most and free.issuperset(range(start, start + width)):
            starts.append(start)
            free.difference_update(range(start, start + width))
    return starts


@pytest.mark.parametrize("seed", range(5))
def test_it_gives_the_lowest_ranges_that_are_free(seed):
    rng, holes = random.Random(seed), Holes(200)
    used = [(start, start + rng.randint(1, 9)) for start in rng.sample(range(210), 20)]
    holes.add_all_but(*np.array(used).T)
    free = set(range(200)).difference(*(range(*pair) for pair in used))
    for _ in range(200):
        width = rng.randint(1, 12)
        if rng.random() < 0.5:
            most = rng.randint(0, 5)
            assert holes.take(width, most).tolist() == lowest(free, width, most)
        else:
            starts = np.array(rng.sample(range(210), 2))
            holes.add(starts, starts + width)
            free |= {n for start in starts for n in range(start, min(start + width, 200))}
        assert holes.free == len(free) and free.issuperset(holes.widest())
        assert not lowest(set(free), len(holes.widest()) + 1, 1)
