"""Pulls from a node's own disk, and from another's."""

import random

import pytest

from tests import oracle
from tests.daemons import wait_until
from tests.end_to_end.disk.helpers import POOL, count, empty_pool, flush, put_on_disk
from tests.peer.nodes import Blocks


def pulled(node):
    paths = ("disk", "nixl")
    return {path: node.metric("kvd_path_bytes_total", op="pull", path=path) for path in paths}


def since(node, before):
    return {path: size - before[path] for path, size in pulled(node).items()}


def drawn(name, seed):
    """A model, its KV, and the ranks that write it and that read it."""
    rng = random.Random(seed)
    model = oracle.draw_model(rng, name)
    spec, size = model.groups["default"], model.block_tokens
    tokens = rng.choice([4 * size, rng.randint(size + 1, 4 * size)])
    shape = (len(spec.layers), tokens, spec.kv_heads, spec.head_dim)
    kv = oracle.whole_kv(*shape, spec.dtype, spec.planes, seed)
    return model, kv, *(oracle.draw_deployment(rng, model, memories=["shared"]) for _ in "wr")


@pytest.mark.parametrize("seed", range(10))
def test_any_topology_and_layout_reads_from_disk_what_another_wrote(node, name, seed):
    model, kv, writers, readers = drawn(name, seed)
    keys = oracle.put_all(node.client, writers, kv)
    empty_pool(node)
    assert node.client.lookup(model, keys) == 0
    assert count(node, model, keys, shard=readers[-1].shard) == len(keys)
    assert oracle.all_read(node.client, readers[-1:], kv)
    assert count(node, model, keys) == len(keys)
    assert oracle.all_read(node.client, readers, kv)


@pytest.mark.parametrize("seed", range(10, 16))
@pytest.mark.parametrize("which", ["other", "old"])
def test_other_nodes_pull_what_is_only_on_disk(request, node, name, which, seed):
    reader = request.getfixturevalue(which)
    model, kv, writers, readers = drawn(name, seed)
    keys = oracle.put_all(node.client, writers, kv)
    empty_pool(node)
    for some in (readers[-1:], readers):
        shards = [worker.shard for worker in some]
        wait_until(lambda s=shards: count(reader, model, keys, shard=s) == len(keys), "the pull")
        assert oracle.all_read(reader.client, some, kv)
    wait_until(lambda: node.status().pool.free_bytes == POOL, "the staged slots to be free")


def test_a_reader_takes_more_than_the_sources_pool_holds(node, old):
    blocks = Blocks(80)
    put_on_disk(node, blocks)
    wait_until(lambda: count(old, blocks.model, blocks.keys) == 80, "the pull")
    assert old.has(blocks)


def test_a_ticket_gives_nothing_from_the_disk(node, other):
    blocks = Blocks(4)
    node.put(blocks)
    empty_pool(node)
    node.put(blocks, slice(2))
    with node.client.lease(blocks.model, blocks.keys) as lease:
        assert count(other, blocks.model, blocks.keys, ticket=lease.ticket) == 2


def test_one_prefix_comes_from_the_pool_the_disk_and_another_node(node, other):
    blocks, size = Blocks(9), 64 << 10
    node.put(blocks, slice(5))
    empty_pool(node)
    node.put(blocks, slice(2))
    other.put(blocks)
    before = pulled(node)
    wait_until(lambda: count(node, blocks.model, blocks.keys) == 9, "the pull")
    assert node.has(blocks)
    assert since(node, before) == {"disk": 3 * size, "nixl": 4 * size}


def test_pulls_of_the_same_blocks_share_one_read_and_leave_the_directory_alone(node):
    blocks = Blocks(20)
    put_on_disk(node, blocks)
    empty_pool(node)
    before, lookups = pulled(node), node.metric("kvd_directory_lookups_total")
    leases = [pull.result(60) for pull in [node.pull(blocks) for _ in range(8)]]
    assert [lease.count for lease in leases] == [20] * 8 and node.has(blocks)
    assert since(node, before) == {"disk": blocks.size, "nixl": 0}
    assert node.metric("kvd_directory_lookups_total") == lookups
    for lease in leases:
        lease.release()


def test_pulls_from_disk_leave_room_for_puts_and_tell_when_they_were_crowded(node):
    long, short, fresh = Blocks(40), Blocks(8), Blocks(3)
    put_on_disk(node, long)
    put_on_disk(node, short)
    empty_pool(node)
    with node.pull(long).result(60) as first, node.pull(short).result(60) as second:
        assert (first.count, first.crowded) == (28, False)  # 90% of 32
        assert (second.count, second.crowded) == (0, True)
        node.put(fresh)
        assert node.has(long, slice(28)) and node.has(fresh)
    flush(node)
    assert node.fetches(short, None)


def test_a_block_leaves_the_directory_when_it_has_left_both_tiers(node, other):
    def found(keys):
        before = other.metric("kvd_directory_lookups_total", result="found")
        count(other, blocks.model, keys)
        other.clear()
        return other.metric("kvd_directory_lookups_total", result="found") > before

    blocks, witness = Blocks(1), Blocks(1)
    node.put(blocks)
    empty_pool(node)
    node.put(witness)  # its hint follows the pool's withdrawal
    wait_until(lambda: count(other, witness.model, witness.keys), "the witness")
    wait_until(lambda: found(blocks.keys), "the disk's hint")
    assert node.client.remove(blocks.model, blocks.keys) == 1
    wait_until(lambda: not found(blocks.keys), "the withdrawal")


@pytest.mark.parametrize("how", ["remove", "clear"])
def test_a_pull_in_flight_does_not_bring_back_what_is_removed(node, how):
    for _ in range(5):
        blocks = Blocks(24)
        put_on_disk(node, blocks)
        empty_pool(node)
        pulls = [node.pull(blocks) for _ in range(3)]
        if how == "remove":
            assert node.client.remove(blocks.model, blocks.keys) == 24
        else:
            node.clear()
        for pull in pulls:
            pull.result(60).release()
        flush(node)
        status = node.status()
        assert not status.models and not status.disk_models
