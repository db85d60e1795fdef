"""Keys and identities: the same in every process, and different for anything that differs."""

import os
import pickle
import subprocess
import sys

import pytest
import torch

import kvd
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb
from tests.oracle import Worker

BASE = {"block_tokens": 4, "layers": 2, "kv_heads": 2, "head_dim": 8, "dtype": torch.float16}
MODEL = kvd.Model("m@1", **BASE)


def test_keys_do_not_change_between_processes_or_releases():
    program = (
        "import kvd; print(kvd.Model('m@1', block_tokens=4, layers=2, kv_heads=2, head_dim=8,"
        " dtype='float16').keys(range(8), salt=b's')[1].hex())"
    )
    found = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}, text=True
        ).strip()
        for seed in ("1", "2")
    }
    # Stored pools depend on this value. If it must change, so must KEY_SCHEME.
    assert found == {"127d25f612211cd79d725a404e95ff8aa335ca1600b11245ecccf1d0e8b2f321"}
    assert found == {MODEL.keys(range(8), salt=b"s")[1].hex()}


def test_a_key_covers_its_whole_prefix():
    keys = MODEL.keys([1, 2, 3, 4, 5, 6, 7, 8, 9])
    assert len(keys) == 2
    assert MODEL.keys(torch.tensor([1, 2, 3, 4, 0, 0, 0, 0]))[0] == keys[0]
    assert MODEL.keys([0, 2, 3, 4, 5, 6, 7, 8])[1] != keys[1]
    assert MODEL.keys([]) == MODEL.keys([], partial=True) == []


def test_short_blocks_and_salts_cannot_be_confused():
    chains = [
        MODEL.keys(tokens, salt=salt, partial=True)
        for tokens in ([0], [0, 0], [0, 0, 0, 0], [2**32])
        for salt in (b"", b"\0", bytes(8), b"a")
    ]
    assert len({chain[-1] for chain in chains}) == len(chains)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": torch.bfloat16},
        {"encoding": "tiles"},
        {"block_tokens": 8},
        {"layers": 1},
        {"layers": [0, 2]},
        {"kv_heads": 1},
        {"head_dim": 4},
        {"planes": 1},
        {"window": 4},
        {"name": "@2"},
    ],
    ids=str,
)
def test_any_difference_is_a_miss(client, name, change):
    Worker(kvd.Model(name, **BASE)).attach(client).put([b"k"], [0]).result()
    fields = BASE | change
    other = kvd.Model(name + fields.pop("name", ""), **fields)
    assert client.lookup(other, [b"k"]) == 0
    with pytest.raises(kvd.Miss):
        Worker(other).attach(client).get([b"k"], [0]).result()


def test_another_key_scheme_is_a_miss(daemon, client, name):
    model = kvd.Model(name, **BASE)
    Worker(model).attach(client).put([b"k"], [0]).result()
    request = pb.Blocks(model=wire.model_message(model), keys=[b"k"])
    assert daemon.call("Lookup", request).count == 1
    request.model.key_scheme += 1
    assert daemon.call("Lookup", request).count == 0


def test_keys_that_differ_only_in_length_or_late(client, name):
    model = kvd.Model(name, **BASE)
    Worker(model).attach(client).put([b"k", bytes(64)], [0, 1]).result()
    assert client.lookup(model, [b"k", bytes(64)]) == 2
    for other in (b"k\0", bytes(63), bytes(32), bytes(63) + b"\1"):
        assert client.lookup(model, [other]) == 0


def test_a_model_travels_to_a_worker_process():
    assert pickle.loads(pickle.dumps(MODEL)).keys(range(4)) == MODEL.keys(range(4))
