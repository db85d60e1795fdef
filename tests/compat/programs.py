"""Programs that users may have written for the release. They run with either client."""

import os
import random
from unittest import mock

import pytest
import torch

import kvd
from tests import oracle

SHAPE = {"kv_heads": 4, "head_dim": 8, "dtype": torch.int32}


def plain_model(name):
    return kvd.Model(name, block_tokens=4, layers=3, **SHAPE)


def put_lookup_and_get(socket, name):
    model, kv = plain_model(name), oracle.whole_kv(3, 14, 4, 8)
    with mock.patch.dict(os.environ, KVD_SOCKET=socket), kvd.connect(timeout=60) as client:
        left, right = oracle.deployment(model, tp=2)
        keys = oracle.put_all(client, [left], kv)
        assert left.cache.path == "shared"
        assert client.lookup(model, keys) == 0
        assert client.lookup(model, keys, shard=left.shard) == 4
        oracle.put_all(client, [right], kv)
        assert client.lookup(model, [*keys, b"more"]) == 4
        assert oracle.all_read(client, oracle.deployment(model, tp=4, layout="BLKHND"), kv)


def layer_by_layer(socket, name):
    model, kv = plain_model(name), oracle.whole_kv(3, 12, 4, 8)
    writer, reader = oracle.Worker(model), oracle.Worker(model, "BHKND")
    keys, pages = model.keys(range(12)), writer.pick_pages(12)
    writer.fill(kv, pages)
    with kvd.connect(socket, timeout=60) as client:
        cache = writer.attach(client)
        cache.put(keys, pages, layers=[1]).result(60)
        assert client.lookup(model, keys) == 0
        reader.attach(client).get(keys, pages, layers=[1]).result(60)
        assert reader.holds(kv, pages, layers=[1])
        for future in [cache.put(keys, pages, layers=[layer]) for layer in (0, 2)]:
            future.result(60)
        assert oracle.all_read(client, [reader], kv)


def staged(socket, name):
    model, kv = plain_model(name), oracle.whole_kv(3, 18, 4, 8)
    writers = oracle.deployment(model, tp=2, memory="cpu")
    reader = oracle.Worker(model, "BHNKD", page_tokens=2, memory="cpu")
    with kvd.connect(socket, timeout=60) as client:
        oracle.put_all(client, writers, kv)
        assert oracle.all_read(client, [reader], kv)
    assert {worker.cache.path for worker in (*writers, reader)} == {"staged"}


def leases_and_tickets(socket, name):
    model, kv = plain_model(name), oracle.whole_kv(3, 12, 4, 8)
    keys, worker = model.keys(range(12)), oracle.Worker(model)
    with kvd.connect(socket, timeout=60) as client:
        pending = client.lease(model, keys, ttl=600, pending=True)
        pull = client.pull(model, keys, pending.ticket)
        oracle.put_all(client, [worker], kv)
        with pull.result(60) as pulled:
            assert (pending.count, pulled.count) == (0, 3)
            assert oracle.all_read(client, [worker], kv)
        pending.renew()
        client.release(pending.ticket)
        with pytest.raises(kvd.Miss):
            pending.renew()
        with pytest.raises(kvd.PullFailed, match="has ended"):
            client.pull(model, keys, [pending.ticket]).result(60)
        with client.lease(model, keys[:2]) as lease, client.pull(model, keys).result(60) as local:
            assert (lease.count, local.count) == (2, 3)


def errors(socket, name):
    model, kv = plain_model(name), oracle.whole_kv(3, 8, 4, 8)
    worker = oracle.Worker(model)
    with kvd.connect(socket, timeout=60) as client:
        keys = oracle.put_all(client, [worker], kv)
        worker.blank()
        with pytest.raises(kvd.Miss) as miss:
            worker.attach(client).get([*keys, b"more"], [5, 3, 1]).result(60)
        assert miss.value.loaded == 2 and worker.holds(kv, [5, 3])
        with pytest.raises(kvd.InvalidRequest):
            worker.cache.get(keys, [0, worker.page_count]).result(60)
        huge = kvd.Model(name, block_tokens=4096, layers=64, **SHAPE | {"head_dim": 128})
        with pytest.raises(kvd.PoolFull):
            client.lease(huge, keys, pending=True)


PROGRAMS = [put_lookup_and_get, layer_by_layer, staged, leases_and_tickets, errors]


def samples(name, side):
    """(workers, KV, salt) of models and shards with options. Each side splits its own way."""
    for seed in range(4):
        model = oracle.draw_model(random.Random(seed), f"{name}-{seed}")
        group = model.groups["default"]
        shape = (len(group.layers), 3 * model.block_tokens - seed % 3, group.kv_heads)
        kv = oracle.whole_kv(*shape, group.head_dim, group.dtype, group.planes, seed)
        yield oracle.draw_deployment(random.Random(f"{side}{seed}"), model), kv, b"salt" * seed

    groups = {
        "full": kvd.Group(layers=[0, 3], **SHAPE),
        "window": kvd.Group(layers=[1], window=5, **SHAPE),
        "packed": kvd.Group(layers=[2], planes=1, encoding="tiles", **SHAPE),
        "state": kvd.Group(layers=[4], planes=1, state=True, **SHAPE),
    }
    hybrid = kvd.Model(f"{name}-hybrid", block_tokens=4, groups=groups)
    for seed, (group_name, group) in enumerate(groups.items()):
        tp = 4 if group.state else 1 + (side == "read")
        layout = "BHD" if group.state else "KBHND"
        kv = oracle.whole_kv(len(group.layers), 12, 4, 8, planes=group.planes, seed=seed)
        yield oracle.deployment(hybrid, tp, group=group_name, layout=layout), kv, b""


def write_samples(socket, name):
    with kvd.connect(socket, timeout=60) as client:
        for workers, kv, salt in samples(name, "write"):
            if workers[0].spec.state:
                for worker in workers:
                    worker.fill(kv[:, :, :3], [2, 0, 1])
                    keys = worker.model.keys(range(12))
                    worker.attach(client).put(keys, [2, 0, 1]).result(60)
            else:
                oracle.put_all(client, workers, kv, salt)


def read_samples(socket, name):
    with kvd.connect(socket, timeout=60) as client:
        for workers, kv, salt in samples(name, "read"):
            keys = workers[0].model.keys(range(kv.shape[2]), salt=salt, partial=True)
            assert client.lookup(workers[0].model, keys) == 3
            if workers[0].spec.state:
                for worker in workers:
                    worker.attach(client).get(keys, [4, 7, 5]).result(60)
                    assert worker.holds(kv[:, :, :3], [4, 7, 5])
            else:
                assert oracle.all_read(client, workers, kv, salt)
