"""Each mistake gets an error that names its cause, copies nothing, and harms nothing."""

import pytest
import torch

import kvd
from kvd import InvalidRequest, Model, Shard
from tests.oracle import Worker, whole_kv

SHAPE = {"block_tokens": 16, "layers": 2, "kv_heads": 4, "head_dim": 8, "dtype": torch.float32}


@pytest.mark.parametrize("memory", ["shared", "cpu"])
@pytest.mark.parametrize(
    ("keys", "pages", "more", "cause"),
    [
        ([b"a", b"b"], [0, 32], {}, "page 32 is out of range"),
        ([b"a", b"b"], [0, -1], {}, "page -1 is out of range"),
        ([b"a", b"b"], [0, 2**70], {}, "page numbers"),
        ([b"a", b"b"], [0], {}, "1 pages are given for 2 keys"),
        ([], [0], {}, "1 pages are given for 0 keys"),
        ([b"a", b"b"], [[0], [1]], {}, "flat list"),
        ([b"a", b"b"], [0, 1.5], {}, "page numbers"),
        ([b"a", b""], [0, 1], {}, "a key has 0 bytes"),
        ([b"a", bytes(65)], [0, 1], {}, "a key has 65 bytes"),
        ([b"a", "b"], [0, 1], {}, "list of bytes"),
        (b"ab", [0, 1], {}, "list of bytes"),
        ([b"a"] * 300_000, [0], {}, "over the limit of 262144"),
        ([b"a"], [0], {"tail": 0}, "tail is 0"),
        ([b"a"], [0], {"tail": 17}, "tail is 17"),
        ([b"a"], [0], {"layers": [2]}, r"layers \[2\] are not attached"),
        ([b"a"], [0], {"layers": []}, "at least one layer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_put_and_get(client, name, memory, keys, pages, more, cause):
    worker = Worker(Model(name, **SHAPE), memory=memory)
    cache = worker.attach(client)
    with pytest.raises(InvalidRequest, match=cause):
        cache.put(keys, pages, **more).result()
    assert client.lookup(worker.model, [b"a"]) == 0
    worker.fill(whole_kv(2, 32, 4, 8), [0, 1])
    cache.put([b"a", b"b"], [0, 1]).result()
    worker.blank()
    with pytest.raises(InvalidRequest, match=cause):
        cache.get(keys, pages, **more).result()
    assert worker.is_blank()


def test_may_decline_is_no_text(client, name):
    cache = Worker(Model(name, **SHAPE)).attach(client)
    with pytest.raises(InvalidRequest, match="may_decline must be of type bool, not str"):
        cache.put([b"a"], [0], may_decline="no").result()


@pytest.mark.parametrize("memory", ["shared", "cpu"])
def test_a_get_must_not_overwrite_itself(client, name, memory):
    worker = Worker(Model(name, **SHAPE), memory=memory)
    worker.attach(client).put([b"a", b"b"], [3, 3]).result()
    with pytest.raises(InvalidRequest, match="page 3 is named twice"):
        worker.cache.get([b"a", b"b"], [3, 3]).result()
    repeated = client.attach(worker.model, [worker.tensors[0]] * 2, layout="KBNHD")
    with pytest.raises(InvalidRequest, match="share memory"):
        repeated.get([b"a"], [0]).result()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layout": "KBHND"}, "H=16, but this shard holds 4"),
        ({"layout": "BKNHD"}, "K=8, but this shard holds 2 planes"),
        ({"layout": "BNHD"}, "5 dimensions and layout 'BNHD' has 4"),
        ({"layout": "KBNND"}, "not valid"),
        ({"layout": "nhd"}, "not valid"),
        ({"layout": None}, "not valid"),
        ({"shard": Shard(tp=(0, 2))}, "H=4, but this shard holds 2"),
        ({"shard": Shard(tp=(0, 3))}, "4 KV heads cannot be dealt to 3"),
        ({"shard": Shard(dcp=(0, 3))}, "block_tokens=16 is no multiple of 3"),
        ({"shard": Shard(dcp=(0, 2))}, "holds 8 of a block's 16 tokens.*16-token pages"),
        ({"shard": Shard(layers=[1, 7])}, r"no layers \[7\]"),
        ({"shard": Shard(layers=[1])}, "2 tensors are given for 1 layers"),
        ({"shard": (0, 1)}, "shard must be of type Shard, not tuple"),
        ({"group": "other"}, "name one of the model's"),
        ({"tensors": []}, "0 tensors"),
        ({"tensors": [1, 2]}, "torch tensor"),
        ({"tensors": [torch.empty(2, 8, 16, 4, 8).half()] * 2}, "dtype torch.float16"),
        ({"tensors": [torch.empty(2, n, 16, 4, 8) for n in (8, 9)]}, "one shape"),
        ({"tensors": [torch.empty(2, 0, 16, 4, 8)] * 2}, "not empty"),
        ({"tensors": [torch.empty(2, 8, 16, 4, 8)] * 3000}, "over the limit of 2048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_attach(client, name, change, cause):
    tensors = list(kvd.shared_empty((2, 2, 8, 16, 4, 8), dtype=torch.float32))
    with pytest.raises(InvalidRequest, match=cause):
        client.attach(Model(name, **SHAPE), **{"tensors": tensors, "layout": "KBNHD"} | change)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Model("", **SHAPE), "name is empty"),
        (lambda: Model("m", **SHAPE | {"layers": [1, 1]}), "each once"),
        (lambda: Model("m", **SHAPE | {"kv_heads": 0}), "kv_heads is 0"),
        (lambda: Model("m", **SHAPE | {"dtype": "f32"}), "dtype 'f32' is unknown"),
        (lambda: Model("m", **SHAPE, windw=4), "windw"),
        (lambda: Model("m", **SHAPE, groups={}), "beside `groups`"),
        (lambda: Model("m", **SHAPE).keys([1.5]), "whole numbers"),
        (lambda: Model("m", **SHAPE).keys([1], salt="s"), "give bytes"),
        (lambda: Shard(tp=(2, 2)), "tp rank is 2"),
        (lambda: Shard(tp=2), "give a pair"),
        (lambda: kvd.connect("/" + "x" * 200), "choose a shorter one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_descriptions(make, cause):
    with pytest.raises(InvalidRequest, match=cause):
        make()


@pytest.mark.parametrize("ttl", [0, -1, float("nan"), float("inf"), "30"])
def test_ttl(client, name, ttl):
    with pytest.raises(InvalidRequest, match="ttl is"):
        client.lease(Model(name, **SHAPE), [b"a"], ttl=ttl)


def test_no_daemon(tmp_path):
    with pytest.raises(kvd.Unavailable, match="start `kvd serve`"):
        kvd.connect(tmp_path / "none.sock")


@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (b"", "has 0 bytes"),
        (bytes(65), "has 65 bytes"),
        ("text", "of bytes"),
        (7, "of bytes"),
        (None, "of bytes"),
    ],
    ids=["empty", "long", "text", "number", "none"],
)
def test_a_bad_key_among_few_or_many(client, name, count, key, cause):
    model, keys = Model(name, **SHAPE), [bytes(32)] * count
    for call in client.lookup, client.lease, client.remove, lambda *a: client.pull(*a).result():
        with pytest.raises(kvd.InvalidRequest, match=cause):
            call(model, [*keys, key])
    assert client.lookup(model, [*keys, bytearray(b"k"), memoryview(b"k")]) == 0
