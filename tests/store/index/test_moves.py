"""The plan by which pieces leave the end of a pool."""

import random

import numpy as np

from kvd.store.index import moves


def test_pieces_that_fit_together_all_get_a_place_and_overwrite_none():
    rng = random.Random(1)
    for _ in range(500):
        pieces, end = [], 0
        for _ in range(rng.randrange(30)):
            start, size = end + rng.choice([0, 0, 1, 3, 20]), rng.choice([1, 1, 3, 16])
            pieces.append((start, size))
            end = start + size
        room = sum(size for _, size in pieces) + rng.choice([0, 0, 1, 5, 40])
        inside = [piece for piece in pieces if piece[0] < room]
        pieces = inside + sorted(pieces[len(inside) :], key=lambda piece: piece[1])
        starts, sizes = np.array(pieces, np.int64).reshape(-1, 2).T.copy()
        order, places = np.zeros((2, len(pieces)), np.int64)
        moves.plan(starts, sizes, len(inside), room, order, places)

        assert sorted(order) == list(range(len(pieces)))
        taken = {granule for start, size in pieces for granule in range(start, start + size)}
        for piece, place in zip(order, places, strict=True):
            start, size = pieces[piece]
            taken -= set(range(start, start + size))
            assert place <= min(start, room - size)
            assert taken.isdisjoint(range(place, place + size))
            taken |= set(range(place, place + size))
