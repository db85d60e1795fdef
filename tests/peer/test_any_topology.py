"""Any deployment reads what any other wrote on other nodes, and only its own part travels."""

import random

import pytest
import torch

import kvd
from tests import oracle

SHAPE = {"kv_heads": 4, "head_dim": 8, "dtype": torch.float32}


def cells(workers, tokens):
    """Each (layer, head, token) that some worker holds."""
    return {
        (layer, head, token)
        for worker in workers
        for layer in worker.layers
        for head in worker.heads
        for token in worker.own_tokens(tokens)
    }


def ticket_of(node, model, keys, workers=None):
    shards = workers and [worker.shard for worker in workers]
    return node.client.lease(model, keys, shard=shards).ticket


@pytest.mark.parametrize("seed", range(24))
def test_engines_that_span_nodes(source, nhd_source, reader, name, seed):
    rng = random.Random(seed)
    model = oracle.draw_model(rng, name)
    spec = model.groups["default"]
    tokens = rng.choice([3 * model.block_tokens, rng.randint(1, 4 * model.block_tokens)])
    kv = oracle.whole_kv(
        len(spec.layers), tokens, spec.kv_heads, spec.head_dim, spec.dtype, spec.planes, seed
    )
    prefill, earlier, decode = (
        oracle.draw_deployment(rng, model, memories=["shared"]) for _ in range(3)
    )
    rng.shuffle(prefill)
    split, tickets = rng.randint(0, len(prefill)), []
    for node, ranks in ((source, prefill[:split]), (nhd_source, prefill[split:])):
        if ranks:
            keys = oracle.put_all(node.client, ranks, kv)
            tickets.append(ticket_of(node, model, keys, ranks))
    if earlier := rng.sample(earlier, rng.randint(0, min(len(earlier) - 1, 2))):
        oracle.put_all(reader.client, earlier, kv)
    decode = rng.sample(decode, rng.randint(1, min(len(decode), 4)))

    before = reader.pulled
    pulled = reader.client.pull(model, keys, tickets, shard=[w.shard for w in decode]).result(60)

    assert pulled.count == len(keys)
    assert oracle.all_read(reader.client, decode, kv)
    lacking = cells(decode, tokens) - cells(earlier, tokens)
    assert (
        reader.pulled - before == len(lacking) * spec.planes * spec.head_dim * spec.dtype.itemsize
    )


def test_half_of_a_source_is_no_block(source, reader, name):
    model = kvd.Model(name, block_tokens=4, layers=2, **SHAPE)
    first, _ = oracle.deployment(model, tp=2)
    keys = oracle.put_all(source.client, [first], oracle.whole_kv(2, 8, 4, 8))
    before = reader.pulled
    assert (
        reader.client.pull(model, keys, ticket_of(source, model, keys, [first])).result().count == 0
    )
    assert reader.pulled == before


def test_a_rank_without_a_token_of_the_short_block(source, reader, name):
    model = kvd.Model(name, block_tokens=8, layers=2, **SHAPE)
    kv = oracle.whole_kv(2, 9, 4, 8)
    keys = oracle.put_all(source.client, [oracle.Worker(model)], kv)
    _, second = oracle.deployment(model, dcp=2)
    ticket = ticket_of(source, model, keys)
    assert reader.client.pull(model, keys, ticket, shard=second.shard).result().count == 2
    assert oracle.all_read(reader.client, [second], kv)
    assert reader.client.lookup(model, keys) == 0


def test_more_layers_than_one_piece_has(source, reader, name):
    model = kvd.Model(name, block_tokens=2, layers=150, **SHAPE)
    kv = oracle.whole_kv(150, 5, 4, 8)
    keys = oracle.put_all(source.client, [oracle.Worker(model, "BLKHND")], kv)
    stage = oracle.Worker(model, "BLKNHD", kvd.Shard(layers=range(30, 140)))
    ticket = ticket_of(source, model, keys)
    assert reader.client.pull(model, keys, ticket, shard=stage.shard).result().count == 3
    assert oracle.all_read(reader.client, [stage], kv)
    assert reader.client.pull(model, keys, ticket).result().count == 3
    assert oracle.all_read(reader.client, [oracle.Worker(model, "BLKNHD")], kv)


@pytest.mark.parametrize(("tokens", "window_tokens"), [(24, 8), (22, 10)])
def test_a_hybrid_model_moves_only_what_resuming_needs(source, reader, name, tokens, window_tokens):
    groups = {
        "full": kvd.Group(layers=[0], **SHAPE),
        "window": kvd.Group(layers=[1], window=8, **SHAPE),
        "state": kvd.Group(layers=[2], state=True, planes=1, **SHAPE | {"kv_heads": 1}),
    }
    model = kvd.Model(name, block_tokens=4, groups=groups)
    keys, tail = oracle.keys_and_tail(model, tokens)
    kvs = {
        "full": oracle.whole_kv(1, tokens, 4, 8),
        "window": oracle.whole_kv(1, tokens, 4, 8, seed=1),
        "state": oracle.whole_kv(1, 6, 1, 8, planes=1, seed=2),
    }
    pages = list(range(6))
    for group, kv in kvs.items():
        worker = oracle.Worker(model, "BKHD" if group == "state" else "KBNHD", group=group)
        worker.fill(kv, pages)
        with worker.attach(source.client) as cache:
            cache.put(keys, pages, tail=tail).result(60)

    before = reader.pulled
    assert reader.client.pull(model, keys, ticket_of(source, model, keys)).result().count == 6
    assert reader.pulled - before == (tokens + window_tokens) * 256 + 32

    for group, first, start in (("full", 0, 0), ("window", 4, 16), ("state", 5, 5)):
        worker = oracle.Worker(model, "BKHD" if group == "state" else "KBHND", group=group)
        with worker.attach(reader.client) as cache:
            cache.get(keys[first:], pages[first:], tail=tail).result(60)
        assert worker.holds(kvs[group][:, :, start:], pages[first:])


def test_packed_pages_move_whole_and_never_mix(source, reader, name):
    model = kvd.Model(name, block_tokens=8, layers=2, encoding="tiles", **SHAPE)
    kv = oracle.whole_kv(2, 12, 4, 8)
    keys, pages = oracle.keys_and_tail(model, 10)[0], [0, 1, 2]

    def put(node, worker, pages):
        worker.fill(kv, pages)
        with worker.attach(node.client) as cache:
            cache.put(keys, pages[: -(-10 // worker.page_tokens)], tail=2).result(60)

    put(source, oracle.Worker(model, "KBHND", page_tokens=4), pages)
    # The reader has half of the heads, in pages of another size.
    put(reader, oracle.Worker(model, "KBHND", kvd.Shard(tp=(0, 2)), page_tokens=2), list(range(6)))
    ticket, before = ticket_of(source, model, keys), reader.pulled

    assert reader.client.pull(model, keys, ticket, shard=kvd.Shard(dcp=(0, 2))).result().count == 0
    assert reader.client.pull(model, keys, ticket).result().count == 2
    assert reader.pulled - before == kv.numel() * 4
    for worker in oracle.deployment(model, tp=2, layout="KBHND", page_tokens=4):
        with worker.attach(reader.client) as cache:
            cache.get(keys, pages, tail=2).result(60)
        assert worker.holds(kv, pages)
