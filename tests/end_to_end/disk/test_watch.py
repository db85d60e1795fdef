"""The disk as a tier of Watch, Locate and retention."""

from kvd.v1 import kvd_pb2 as pb
from tests import blocks as tiny
from tests.blocks import View
from tests.end_to_end.disk.helpers import count, empty_pool, flush, put_on_disk
from tests.peer.nodes import Blocks


def located(node, model, keys, tier):
    held = node.client.locate(model, keys)[tier]["default"]
    return {key for key, is_held in zip(keys, held, strict=True) if is_held}


def flood(node):
    """Twice what the disk of `other` holds, in chains that are used once."""
    for _ in range(64):
        node.put(Blocks(8))
        flush(node)


def test_a_watch_follows_a_block_through_both_tiers(other):
    blocks = Blocks(6)
    model, keys = blocks.model, set(blocks.keys)
    with other.client.watch(model) as watch:
        view = View(watch).sync()

        def comes_to(pool, disk):
            view.until(lambda: (view.keys("pool"), view.keys("disk")) == (pool, disk))
            assert located(other, model, blocks.keys, "pool") == pool
            assert located(other, model, blocks.keys, "disk") == disk

        put_on_disk(other, blocks)
        comes_to(keys, keys)
        empty_pool(other)
        comes_to(set(), keys)
        assert other.fetches(blocks, None)
        comes_to(keys, keys)
        other.client.remove(model, blocks.keys[4:])
        comes_to(set(blocks.keys[:4]), set(blocks.keys[:4]))
        other.call("Clear", pb.ClearRequest(model=model.name))
        comes_to(set(), set())
        assert view.marks == ["synced"]


def test_a_block_is_on_disk_only_once_every_rank_has_put_it(node, name):
    model, keys = tiny.model_of(name), tiny.keys_of("a", 2)
    tiny.put(node, model, keys, tp=(0, 2))
    flush(node)
    assert not located(node, model, keys, "disk")
    tiny.put(node, model, keys, tp=(1, 2))
    flush(node)
    assert located(node, model, keys, "disk") == set(keys)


def test_retained_blocks_outlast_a_flood_of_the_disk(other):
    early, late, twin, excess = Blocks(40), Blocks(24), Blocks(24), Blocks(200, kib=64)
    assert other.client.retain(early.model, early.keys, "early") == 40
    for blocks in (early, late, twin):
        put_on_disk(other, blocks)
    assert other.client.retain(late.model, late.keys, "late") == 24
    assert other.metric("kvd_retained_bytes", tier="disk") == early.size + late.size
    assert 0 < other.client.retain(excess.model, excess.keys, "excess") < 200
    assert other.metric("kvd_retained_bytes", tier="disk") <= 8 << 20
    with other.client.watch(twin.model) as watch:
        view = View(watch).sync()
        assert view.keys("disk") == set(twin.keys)
        flood(other)
        view.until(lambda: view.keys("disk") == located(other, twin.model, twin.keys, "disk"))
    assert count(other, twin.model, twin.keys) < 24
    for blocks in (early, late):
        assert located(other, blocks.model, blocks.keys, "disk") == set(blocks.keys)
    other.client.unretain(early.model, "early")
    assert other.fetches(late, None)
