"""Layouts and splits on which other KV stores have gone wrong."""

import pytest
import torch

import kvd
from kvd import Group, Model, Shard
from tests.oracle import Worker, all_read, deployment, put_all, whole_kv

F32 = torch.float32


def gqa(name, layers=2, heads=4, dim=16, block=16, dtype=F32, **more):
    return Model(
        name, block_tokens=block, layers=layers, kv_heads=heads, head_dim=dim, dtype=dtype, **more
    )


def stored_bytes(daemon, name, group="default"):
    return sum(m.bytes for m in daemon.status().models if (m.model, m.group) == (name, group))


@pytest.mark.parametrize("dtype", [F32, torch.float16, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("forward", [True, False])
def test_tp1_nhd_and_tp2_hnd(client, name, dtype, forward):
    model, kv = gqa(name, dim=64, dtype=dtype), whole_kv(2, 48, 4, 64, dtype)
    sides = [deployment(model, layout="KBNHD"), deployment(model, tp=2, layout="KBHND")]
    put_all(client, sides[not forward], kv)
    assert all_read(client, sides[forward], kv)


@pytest.mark.parametrize(("writes", "reads"), [("BKHND", "BHKND"), ("BHNKD", "BKNHD")])
def test_axes_of_equal_size_are_told_apart(client, name, writes, reads):
    model, kv = gqa(name, heads=2, dim=2, block=2), whole_kv(2, 6, 2, 2)
    put_all(client, deployment(model, layout=writes), kv)
    assert all_read(client, deployment(model, layout=reads), kv)
    # The same mix-up on both sides would cancel out, but not when the heads are split.
    assert all_read(client, deployment(model, tp=2, layout=reads), kv)


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [128, 128 + 32, 128 + 8, 128 + 37])
def test_a_transposed_plane_in_whole_tiles_and_in_part(client, name, dtype, tokens):
    model = gqa(name, heads=2, dim=96, block=64, dtype=dtype)
    kv = whole_kv(2, tokens, 2, 96, dtype)
    transposed = deployment(model, layout="BHND", paired=True)
    plain = deployment(model, tp=2, layout="KBNHD", page_tokens=16)
    for salt, writers, readers in (b"a", transposed, plain), (b"b", plain, transposed):
        put_all(client, writers, kv, salt)
        assert all_read(client, readers, kv, salt)


def test_more_ranks_than_heads_store_each_head_once(daemon, client, name):
    model, kv = gqa(name, heads=2, dim=64), whole_kv(2, 48, 2, 64)
    put_all(client, deployment(model, tp=4), kv)
    assert all_read(client, deployment(model), kv)
    assert stored_bytes(daemon, name) == kv.nbytes


def test_tp_ratio_that_is_no_whole_number(client, name):
    model, kv = gqa(name, heads=6), whole_kv(2, 32, 6, 16)
    put_all(client, deployment(model, tp=3), kv)
    assert all_read(client, deployment(model, tp=2, layout="BLKHND"), kv)


def test_eight_racing_mla_ranks_copy_and_store_once(daemon, client, name):
    model, kv = gqa(name, heads=1, dim=576, planes=1), whole_kv(2, 256, 1, 576, planes=1)
    keys, ranks = model.keys(range(256)), deployment(model, tp=8, layout="BND")
    for rank in ranks:
        rank.fill(kv, range(16))
        rank.attach(client)
    copied = daemon.metric("kvd_transfer_bytes_total", op="put")
    futures = [rank.cache.put(keys, range(16)) for rank in ranks]
    futures[-1].result()
    assert client.lookup(model, keys) == 16  # a replica's success means that the bytes are there
    for future in futures:
        future.result()
    assert daemon.metric("kvd_transfer_bytes_total", op="put") - copied == kv.nbytes
    assert stored_bytes(daemon, name) == kv.nbytes
    assert all_read(client, deployment(model, layout="BND"), kv)


def test_replicated_mla_beside_sharded_state(daemon, client, name):
    groups = {
        "mla": Group(layers=[0, 2], kv_heads=1, head_dim=64, dtype=F32, planes=1),
        "ssm": Group(layers=[1], kv_heads=2, head_dim=512, dtype=F32, planes=1, state=True),
    }
    model = Model(name, block_tokens=16, groups=groups)
    latent, state = whole_kv(2, 48, 1, 64, planes=1), whole_kv(1, 1, 2, 512, planes=1)
    keys = put_all(client, deployment(model, tp=2, group="mla", layout="BND"), latent)
    ranks = deployment(model, tp=2, group="ssm", layout="BD")
    for rank in ranks:
        assert client.lookup(model, keys) == 0
        rank.fill(state, [3])
        rank.attach(client).put(keys[1:2], [3]).result()
    assert client.lookup(model, keys) == 2  # where the state is, though the latents go on
    for rank in ranks:
        rank.blank()
        rank.cache.get(keys[1:2], [5]).result()
        assert rank.holds(state, [5])
    assert stored_bytes(daemon, name, "mla") == latent.nbytes
    assert stored_bytes(daemon, name, "ssm") == state.nbytes


def test_a_state_after_fewer_tokens_is_another_state(client, name):
    model = gqa(name, layers=1, heads=1, planes=1, state=True)
    cache = Worker(model, "BD").attach(client)
    cache.put([b"k"], [0], tail=9).result()
    for tail in (5, None):
        with pytest.raises(kvd.Miss):
            cache.get([b"k"], [1], tail=tail).result()
    cache.get([b"k"], [1], tail=9).result()


def test_pages_of_other_sizes_pair_by_position(client, name):
    model, kv = gqa(name, block=64), whole_kv(2, 192, 4, 16)
    put_all(client, deployment(model, page_tokens=16), kv)
    assert all_read(client, deployment(model, page_tokens=64), kv)


def test_a_logical_page_split_into_kernel_pages(client, name):
    model, kv = gqa(name, block=32), whole_kv(2, 64, 4, 16)
    logical, keys = Worker(model, "KBNHD"), model.keys(range(64))
    logical.fill(kv, [7, 2])
    split = [tensor.view(2, 64, 16, 4, 16) for tensor in logical.tensors]
    client.attach(model, split, layout="KBNHD").put(keys, [14, 15, 4, 5]).result()
    assert all_read(client, deployment(model), kv)


@pytest.mark.parametrize("memory", ["shared", "cpu"])
def test_rows_of_68_bytes_and_padding(client, name, memory):
    model, kv = gqa(name, dim=68, dtype=torch.uint8), whole_kv(2, 48, 4, 68, torch.uint8)
    put_all(client, deployment(model, padding=3, memory=memory), kv)
    assert all_read(client, deployment(model, tp=2, layout="BKHND", padding=60, memory=memory), kv)


def test_a_hit_needs_every_rank(client, name):
    model, kv = gqa(name, layers=3), whole_kv(3, 32, 4, 16)
    ranks = deployment(model, stages=([0], [1, 2]), dcp=2)
    keys = put_all(client, ranks[:3], kv)
    assert client.lookup(model, keys) == 0
    assert client.lookup(model, keys, shard=[rank.shard for rank in ranks[:3]]) == 2
    assert client.lookup(model, keys, shard=ranks[3].shard) == 0
    reader = Worker(model)
    with pytest.raises(kvd.Miss) as miss:
        reader.attach(client).get(keys, [0, 1]).result()
    assert miss.value.loaded == 0 and reader.is_blank()
    put_all(client, ranks[3:], kv)
    assert client.lookup(model, keys) == 2
    assert all_read(client, [reader], kv)


def test_deployments_complete_each_other(client, name):
    model, kv = gqa(name), whole_kv(2, 32, 4, 16)
    keys = put_all(client, [deployment(model, tp=2)[0], deployment(model, dcp=2)[0]], kv)
    assert client.lookup(model, keys) == 0
    put_all(client, [Worker(model, shard=Shard(tp=(1, 2), dcp=(1, 2)))], kv)
    assert client.lookup(model, keys) == 2
    assert all_read(client, deployment(model, pcp=2, interleave=4), kv)


def test_an_mtp_layer_does_not_overwrite_layer_0(client, name):
    model, kv = gqa(name, layers=[0, 1, 2]), whole_kv(3, 32, 4, 16)
    put_all(client, deployment(model, stages=([0, 1], [2])), kv)
    assert all_read(client, deployment(model, stages=([2, 0], [1])), kv)


@pytest.mark.parametrize(("layout", "memory"), [("KBNHD", "shared"), ("BLKHND", "cpu")])
def test_eighty_layers_one_at_a_time(daemon, client, name, layout, memory):
    model, kv = gqa(name, layers=80), whole_kv(80, 32, 4, 16)
    worker, keys = Worker(model, layout, page_count=4, memory=memory), model.keys(range(32))
    worker.fill(kv, [3, 1])
    cache = worker.attach(client)
    for future in [cache.put(keys, [3, 1], layers=[i]) for i in range(80) if i != 70]:
        future.result()
    assert client.lookup(model, keys) == 0
    worker.blank()
    cache.get(keys, [0, 2], layers=[69, 3]).result()
    with pytest.raises(kvd.Miss):
        cache.get(keys, [0, 2], layers=[70]).result()
    assert worker.holds(kv, [0, 2], layers=[3, 69])
    worker.fill(kv, [3, 1])
    cache.put(keys, [3, 1], layers=[70]).result()
    assert all_read(client, deployment(model, tp=2, page_count=4), kv)
    assert stored_bytes(daemon, name) == kv.nbytes


def test_a_window_needs_only_its_last_blocks(client, name):
    shape = {"kv_heads": 2, "head_dim": 8, "dtype": F32}
    groups = {"full": Group(layers=[0], **shape), "swa": Group(layers=[1], window=32, **shape)}
    model = Model(name, block_tokens=16, groups=groups)
    keys = model.keys(range(16 * 8))
    Worker(model, group="full").attach(client).put(keys[:7], range(7)).result()
    swa = Worker(model, group="swa").attach(client)
    swa.put([keys[i] for i in (3, 4, 6, 7)], range(4)).result()
    assert model.needed(5, "swa") == range(3, 5)
    assert client.lookup(model, keys) == 5
    assert client.lookup(model, keys[:4]) == 0
    assert client.lookup(model, keys, shard=Shard(layers=[1])) == 8


def test_packed_pages_cross_tp_and_pp_but_not_page_sizes(client, name):
    model, kv = gqa(name, block=32, encoding="tiles"), whole_kv(2, 64, 4, 16)
    put_all(client, deployment(model, tp=2, layout="BHKND", page_tokens=16), kv)
    readers = deployment(model, tp=4, stages=([0], [1]), layout="BHKND", page_tokens=16)
    assert all_read(client, readers, kv)
    for other in ({"page_tokens": 32}, {"page_tokens": 16, "dcp": 2}):
        with pytest.raises(kvd.Miss):
            all_read(client, deployment(model, layout="BHKND", **other), kv)
    assert client.lookup(model, model.keys(range(64)), shard=Shard(dcp=(0, 2))) == 0


@pytest.mark.parametrize("memory", ["shared", "cpu"])
def test_a_packed_page_moves_whole_under_a_tail(client, name, memory):
    model, kv = gqa(name, block=32, encoding="tiles"), whole_kv(2, 16, 4, 16)
    worker = Worker(model, "BHKND", page_tokens=16, memory=memory)
    worker.fill(kv, [4])
    worker.attach(client).put([b"k"], [4], tail=5).result()
    worker.blank()
    worker.cache.get([b"k"], [9], tail=5).result()
    assert worker.holds(kv, [9])


@pytest.mark.parametrize("memory", ["shared", "cpu"])
def test_what_lies_past_a_tail_is_never_passed_on(client, name, memory):
    model, kv = gqa(name), whole_kv(2, 16, 4, 16)
    worker = Worker(model, memory=memory)
    worker.fill(kv, [0])
    worker.attach(client).put([b"k"], [0], tail=5).result()
    worker.blank()
    for longer in (6, None):
        with pytest.raises(kvd.Miss):
            worker.cache.get([b"k"], [1], tail=longer).result()
    worker.cache.get([b"k"], [1], tail=5).result()
    assert worker.holds(kv[:, :, :5], [1])


def test_a_rank_with_no_token_of_the_tail(client, name):
    model, kv = gqa(name), whole_kv(2, 17, 4, 16)
    ranks = deployment(model, dcp=2)
    keys = put_all(client, ranks, kv)
    assert client.lookup(model, keys, shard=ranks[1].shard) == 2
    assert all_read(client, deployment(model, dcp=4), kv)


def test_offsets_past_4_gib(client, name):
    model = gqa(name, layers=1, heads=1, dim=1024, planes=1)
    tensor = kvd.shared_empty((80_000, 16, 1024), dtype=F32)  # untouched pages cost nothing
    values = torch.arange(16 * 1024, dtype=F32).view(16, 1024)
    tensor[79_999] = values
    cache = client.attach(model, [tensor], layout="BND")
    cache.put([b"k"], [79_999]).result()
    cache.get([b"k"], [70_000]).result()
    assert torch.equal(tensor[70_000].cpu(), values)
