"""Removal by key: nothing finds the block afterwards, whoever held it."""

import asyncio

import pytest
import torch

import kvd
from kvd.geometry.model import space_of
from kvd.store import Pool, Store, Writers, pack_keys
from tests import oracle
from tests.peer.nodes import Blocks, Node
from tests.store.index.test_allocator import frame_of, model_of


def test_every_group_and_shard_of_a_key_goes_and_no_other_model(client, name):
    shape = {"layers": 2, "kv_heads": 2, "head_dim": 8, "dtype": torch.float32}
    model = kvd.Model(name, block_tokens=16, groups={g: kvd.Group(**shape) for g in "ab"})
    other, kv = kvd.Model(name, block_tokens=16, **shape), oracle.whole_kv(2, 64, 2, 8)
    for group in "ab":
        keys = oracle.put_all(client, oracle.deployment(model, tp=2, group=group), kv)
    assert client.remove(other, keys) == 0
    assert client.remove(model, [keys[2], keys[2], b"absent"]) == 2
    assert client.remove(model, [keys[2]]) == client.remove(model, []) == 0
    assert client.lookup(model, keys, shard=kvd.Shard(tp=(1, 2))) == 2
    assert client.lookup(model, keys[3:]) == 1
    with pytest.raises(kvd.InvalidRequest, match="list of bytes"):
        client.remove(model, keys[0])


def test_a_leased_block_is_gone_at_once_and_after_a_kill(tmp_path):
    blocks = Blocks(4)
    with Node(pool_file=tmp_path / "pool", peer_listen=None) as node:
        ticket = node.offer(blocks)
        assert node.client.remove(blocks.model, blocks.keys[1:3]) == 2
        assert node.client.lookup(blocks.model, blocks.keys) == 1
        assert node.pull(blocks, ticket).result(60).count == 1
        blocks.data[1] += 1
        node.put(blocks, slice(1, 2))
        assert node.has(blocks, slice(2))
        node.restart()
        assert node.client.lookup(blocks.model, blocks.keys) == 2
        assert node.has(blocks, slice(2)) and node.has(blocks, slice(3, 4))
        assert node.status().pool.stored_bytes == 3 << 16


@pytest.mark.parametrize("private", [False, True], ids=["put", "pull"])
@pytest.mark.parametrize("how", ["remove", "clear"])
def test_a_write_in_flight_does_not_bring_the_block_back(private, how):
    store, keys, frame = Store(Pool(1 << 20)), pack_keys([b"key"]), frame_of(model_of(4096), 3)
    space = space_of(model_of(4096), None)

    async def race():
        async with Writers(store).write(space, keys, [frame.region]) as write:
            slots = await write.reserve(0, 1, [(frame, 1)], 1, private)
            await (store.remove([space], keys) if how == "remove" else store.clear(None))
            assert store.usage().reserved == 8192
            write.commit(slots)
            assert not store.find(space, keys).any()

    asyncio.run(race())
    assert store.usage().free == 1 << 20 and not store.stored()
