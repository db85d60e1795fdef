"""Loads the disk's loops before it starts, so that no request waits for a compiler."""

from functools import cache

import numpy as np

from kvd.disk.blocks import Blocks
from kvd.disk.drive import batch, checksums
from kvd.disk.runs import copy_runs
from kvd.disk.shapes import Shapes
from kvd.geometry.model import Model, space_of
from kvd.store import Use, pack_keys


@cache
def warm_up() -> None:
    """Take two names through their whole life, in an index of their own."""
    model = Model("warm-up", block_tokens=1, layers=1, kv_heads=1, head_dim=1, dtype="uint8")
    space, keys = space_of(model, None), pack_keys([b"first", b"second"])
    blocks = Blocks(4, 1, Shapes(0), None)
    ranking = blocks.ranking
    growth = ranking.expect(1, keys)
    rows = blocks.admit(space, keys)
    ranking.use(blocks.find(space, keys), Use.LOOKUP, growth)
    ranking.link(rows, ranking.parents(rows))
    ranking.set_retained(rows, ranking.orphans(rows))
    ranking.release(rows)
    ranking.keys(rows)
    blocks.retained.hashes(space, keys)
    blocks.drop(np.unique(rows))  # its first call imports `numpy.ma`, for 8 ms
    blocks.evict(space.tenant, 1, 1)
    ranking.advance(space.tenant, 1)
    batch.warm_up()
    address = np.array([keys.ctypes.data])
    checksums(address, 1, 0)
    copy_runs(np.array([[0, 1, 1]]), address, address, keys)
