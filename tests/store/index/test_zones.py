"""A pool that is split between NUMA nodes gives a GPU the slots on its own."""

import asyncio
import random

import numpy as np
import pytest

import kvd
from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.workers.transfers import Endpoint, Transfers
from kvd.geometry.layout import dense_tensor, layout_of
from kvd.geometry.model import space_of
from kvd.geometry.piece import Frame
from kvd.geometry.region import Region
from kvd.geometry.request import request_of
from kvd.store import Pool, Store, Writers, pack_keys

MIB = 1 << 20
NODES = (3, 5)


class Rig:
    def __init__(self, size, nodes=NODES):
        self.store = Store(Pool(size, nodes=nodes))
        self.writers, self.zone_bytes = Writers(self.store), size // len(nodes)

    def put(self, numbers, node, size=8192, head=0):
        """Returns the offsets of the slots in the pool."""
        return asyncio.run(self._put(numbers, node, size, head))

    def share_on(self, node, offsets):
        return np.mean(offsets // self.zone_bytes == NODES.index(node))

    async def _put(self, numbers, node, size, head):
        shape = {"layers": 1, "kv_heads": 8, "head_dim": size, "dtype": "uint8", "planes": 1}
        space = space_of(kvd.Model("m", block_tokens=1, **shape), None)
        frame = Frame(space, Region(1, 1 << head, 1), "HND")
        keys = pack_keys([number.to_bytes(8, "little") for number in numbers])
        async with self.writers.write(space, keys, [frame.region]) as write:
            (slots,) = await write.reserve(0, len(keys), [(frame, 1)], 1, numa_node=node)
            write.commit([slots])
        return self.store.addresses(slots.extents) - self.store.pool.address

    def used(self):
        usage = self.store.usage()
        return usage.stored / usage.capacity


@pytest.mark.parametrize("engines", ["one of eight ranks", "eight of one rank"])
def test_slots_are_near_while_the_pool_turns_over(engines):
    rig, rng, near = Rig(32 * MIB), random.Random(0), []
    for request in range(400):
        for gpu in rng.sample(range(8), 8):
            node, together = NODES[gpu // 4], engines == "one of eight ranks"
            first = 4 * (request if together else 8 * request + gpu)
            offsets = rig.put(range(first, first + 4), node, head=gpu * together)
            near.append(rig.share_on(node, offsets))
    assert rig.store.evictions > 1000
    assert np.mean(near) > 0.97
    assert rig.used() > 0.96


def test_the_gpus_of_one_node_can_fill_the_whole_pool():
    rig = Rig(32 * MIB)
    assert rig.share_on(5, rig.put(range(2048), 5)) == 1
    assert rig.share_on(5, rig.put(range(2048, 3900), 5)) == 0
    assert not rig.store.evictions
    for first in range(4000, 12000, 50):
        assert len(rig.put(range(first, first + 50), 5)) == 50
        assert rig.used() > 0.95


def test_a_slot_may_be_larger_than_a_zone():
    rig = Rig(8 * MIB)
    rig.put(range(100), 5)
    assert len(rig.put([0], 5, size=8 * MIB)) == 1


@pytest.mark.parametrize("seed", range(4))
def test_no_slot_has_two_owners_and_all_holes_merge(seed):
    rig, rng = Rig(8 * MIB, nodes=(0, 1, 2, 3)), random.Random(seed)
    for step in range(300):
        size, count = rng.choice([100, 9000, 70_000, 700_000, 3 * MIB]), rng.randint(1, 2)
        assert len(
            rig.put(range(2 * step, 2 * step + count), rng.choice([0, 1, 2, 3, 9, None]), size)
        )
        if rng.random() < 0.05:
            asyncio.run(rig.store.clear(None))
        extents = (tables := rig.store._index.tables).extents[: tables.marks["extents"][0]]
        frames = rig.store._index.catalog.frames
        spans = sorted(
            (2048 * int(e["start"]), frames[e["frame"]].size) for e in extents if e["filled"]
        )
        ends = [start + size for start, size in spans]
        assert all(
            end <= start for end, (start, _) in zip(ends, [*spans[1:], (8 * MIB, 0)], strict=False)
        )
    asyncio.run(rig.store.clear(None))
    assert rig.put([0], None, size=8 * MIB).tolist() == [0]


@pytest.mark.parametrize("node", NODES)
def test_a_put_takes_slots_on_its_workers_node(node):
    rig, pages = Rig(8 * MIB), np.ones((4, 1, 1024), np.uint8)
    model = kvd.Model(
        "m", block_tokens=1, layers=1, kv_heads=1, head_dim=1024, dtype="uint8", planes=1
    )
    space, keys = space_of(model, None), pack_keys([b"a", b"b", b"c", b"d"])
    layout = layout_of(
        space, kvd.Shard(), "BND", [[dense_tensor(pages.ctypes.data, pages.shape, 1)]]
    )
    worker = Endpoint(layout, CpuMover(1), "shared", node)
    request = request_of(layout, 4, np.arange(4), None, None, True)
    asyncio.run(Transfers(rig.store, rig.writers, "auto").put(worker, keys, request))
    (run,) = rig.store.survey(rig.store.find(space, keys))
    assert rig.share_on(node, rig.store.addresses(run.extents) - rig.store.pool.address) == 1
