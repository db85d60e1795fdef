"""What `kvd status` says of a real engine: its hits, why it missed, and what it nearly matches."""

from collections import Counter
from unittest import mock

import torch

import kvd
from kvd.protocol.wire import model_message
from kvd.v1 import kvd_pb2 as pb
from tests.connectors.format import specified_model
from tests.daemon.helpers import run_kvd
from tests.daemons import wait_until


def model_of(folder, dtype):
    specified = specified_model(folder, dtype)
    groups = {name: kvd.Group(**group) for name, group in specified["groups"].items()}
    return kvd.Model(specified["name"], block_tokens=specified["block_tokens"], groups=groups)


def described(daemon, model):
    """Waits, since an engine reports once a second."""
    return wait_until(
        lambda: next((one for one in daemon.status().described if one.model == model.name), None),
        "the engine's description",
    )


def test_hits_and_the_causes_of_misses(plain, weights, daemon, prompt):
    def counts():
        tokens = described(daemon, model).tokens
        return Counter({**tokens.hit, **tokens.missed})

    def bypass(driver, tokens):
        with mock.patch.object(driver.engine.tokenizer_manager, "_validate_bidir_prefix_len"):
            driver.run(tokens, count=1, bidir_prefix_len=100)

    model, tokens = model_of(weights("gqa"), "float32"), prompt()
    plain.forget()
    # At least these: earlier tests' last reports may come late.
    expected = counts() + Counter(never_stored=512, pool=384, bypassed=256)
    assert plain.run(tokens, count=1).loaded == 0
    assert plain.run(tokens[:400], count=1).loaded == 384
    plain.call(bypass, tokens[:300])
    wait_until(lambda: counts() >= expected, "the report")


def test_blocks_of_another_dtype_are_a_near_match(plain, weights, daemon):
    model, other = (model_of(weights("gqa"), dtype) for dtype in ("float32", "bfloat16"))
    plain.forget()
    daemon.clear()  # only the nearest three are shown
    parts = {part.name: part.value for part in described(daemon, model).parts}
    parts = {name: parts[name] for name in parts.keys() - {"block size", "cache groups"}}
    listed = [pb.Part(name=n, value=v) for n, v in (parts | {"dtype": "bfloat16"}).items()]
    daemon.call("Describe", pb.DescribeRequest(model=model_message(other), title="x", parts=listed))
    (group,) = other.groups.values()
    shape = 2, 1, other.block_tokens, group.kv_heads, group.head_dim
    tensors = [kvd.shared_empty(shape, dtype=torch.bfloat16) for _ in group.layers]
    with kvd.connect(daemon.socket, timeout=60) as client:
        cache = client.attach(other, tensors, layout="KBNHD")
        cache.put(other.keys(range(other.block_tokens)), [0]).result(60)

    def is_shown():
        status = run_kvd("status", env={"KVD_SOCKET": str(daemon.socket)}).stdout
        return f"of x ({other.name}): dtype is float32 here, and bfloat16 there\n" in status

    wait_until(is_shown, "the near match")
