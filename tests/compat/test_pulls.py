"""Pulls between this daemon and the released one, which knows only HND and NHD slots."""

import random

import pytest
import torch

import kvd
from kvd.peer.messages import PART_KEYS
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb
from tests import oracle, released
from tests.peer.nodes import Blocks, Node


def pull(source, reader, model, keys, workers):
    ticket = source.client.lease(model, keys).ticket
    shards = [worker.shard for worker in workers]
    return reader.client.pull(model, keys, ticket, shard=shards).result(60).count


def test_the_released_daemon_is_the_released_one():
    with Node(start=False, prefix=released.prefix(), host_layout="auto") as refusing:
        refusing.launch()
        assert refusing.process.wait(200)
        assert "HND, NHD" in refusing.log


@pytest.mark.parametrize("direction", ["new to old", "old to new", "new to new"])
@pytest.mark.parametrize("seed", range(8))
def test_paged_slots_cross_releases(new, other_new, old, name, direction, seed):
    nodes = {"new to old": (new, old), "old to new": (old, new), "new to new": (new, other_new)}
    source, reader = nodes[direction]
    rng = random.Random(seed)
    planes = 1 + seed % 2
    model = kvd.Model(
        name, block_tokens=24, layers=3, kv_heads=4, head_dim=8, dtype=torch.int32, planes=planes
    )
    tokens = rng.choice([72, rng.randint(25, 71)])
    kv = oracle.whole_kv(3, tokens, 4, 8, planes=planes, seed=seed)
    layout = rng.choice(["BHNKD", "BHKND", "KBHND"])
    writers = oracle.deployment(
        model, rng.choice([1, 2]), layout=layout, page_tokens=rng.choice([4, 8, 12])
    )
    keys = oracle.put_all(source.client, writers, kv)
    # Two of the ranks, so that heads, layers and tokens are all cut, the tokens to no whole pages.
    readers = rng.sample(oracle.draw_deployment(rng, model, memories=["shared"]) * 2, 2)
    assert pull(source, reader, model, keys, readers) == len(keys)
    assert oracle.all_read(reader.client, readers, kv)
    assert pull(source, reader, model, keys, writers) == len(keys)
    assert oracle.all_read(reader.client, writers, kv)


def test_blocks_that_differ_only_in_their_pages_look_alike_to_the_release(new, old, name):
    model = kvd.Model(name, block_tokens=8, layers=1, kv_heads=2, head_dim=8, dtype=torch.int32)
    kv, keys = oracle.whole_kv(1, 24, 2, 8), model.keys(range(24))
    for blocks, page_tokens in ((1, 2), (2, 4), (3, 8)):
        writer = oracle.Worker(model, "BHKND", page_tokens=page_tokens)
        oracle.put_all(new.client, [writer], kv[:, :, : 8 * blocks])
    readers = [oracle.Worker(model)]
    assert pull(new, old, model, keys, readers) == 3
    assert oracle.all_read(old.client, readers, kv)


def test_packed_pages_cross_to_the_release(new, old, name):
    shape = {"layers": 2, "kv_heads": 2, "head_dim": 8, "dtype": torch.int32, "planes": 1}
    model = kvd.Model(name, block_tokens=8, encoding="tiles", **shape)
    kv = oracle.whole_kv(2, 16, 2, 8, planes=1)
    keys = oracle.put_all(new.client, [oracle.Worker(model, "BHND", page_tokens=4)], kv)
    readers = oracle.deployment(model, tp=2, layout="BHND", page_tokens=4)
    assert pull(new, old, model, keys, readers) == 2
    assert oracle.all_read(old.client, readers, kv)


@pytest.mark.parametrize("direction", ["new to old", "old to new"])
def test_a_pull_waits_for_a_pending_lease_and_its_reader_releases_it(new, old, direction):
    source, reader = (new, old) if direction == "new to old" else (old, new)
    blocks = Blocks(4)
    ticket = source.client.lease(blocks.model, blocks.keys, pending=True).ticket
    waiting = reader.pull(blocks, ticket)
    reader.wait_for_pulls(1, on="blocks")
    source.put(blocks)
    assert waiting.result(60).count == 4 and reader.has(blocks)
    reader.client.release(ticket)
    with pytest.raises(kvd.PullFailed, match="lease has ended"):
        reader.pull(blocks, ticket).result(60)


@pytest.mark.parametrize("direction", ["new to old", "old to new", "new to new"])
def test_keys_in_parts_cross_releases(new, other_new, old, name, direction):
    nodes = {"new to old": (new, old), "old to new": (old, new), "new to new": (new, other_new)}
    source, reader = nodes[direction]
    # Only a window's last blocks count, so the last part decides, and few blocks are stored.
    shape = {"layers": 1, "kv_heads": 1, "head_dim": 4, "dtype": "uint8", "window": 3}
    model = kvd.Model(name, block_tokens=1, **shape)
    keys = [str(number).encode() for number in range(2 * PART_KEYS + 2)]
    blocks = pb.Inline(model=wire.model_message(model), keys=keys[-4:])
    source.call("Put", pb.PutRequest(blocks=blocks, data=bytes(range(32))))
    with (
        source.client.lease(model, keys) as lease,
        reader.client.pull(model, keys, lease.ticket).result(60) as pulled,
    ):
        assert pulled.count == len(keys)
    del blocks.keys[0]
    assert reader.call("Get", pb.GetRequest(blocks=blocks)).data == bytes(range(8, 32))
