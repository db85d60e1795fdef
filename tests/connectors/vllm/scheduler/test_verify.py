"""`verify` finds stored KV that is not the engine's own, and takes no rounding for that."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import kvd
from kvd.connectors.vllm.settings import Settings
from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy

ALERTS = Path(__file__).parents[4] / "deploy/prometheus/kvd-alerts.yml"


def verified(engine, tokens, run="run"):
    """A request's result, and the blocks that it compared and that differed."""
    (alerted,) = set(re.findall(r"vllm:(\w+)_total", ALERTS.read_text()))
    before = [engine.metric("kvd_verified_blocks"), engine.metric(alerted)]
    result = getattr(engine, run)(tokens)
    assert engine.used_pages() == 0
    return (
        result,
        engine.metric("kvd_verified_blocks") - before[0],
        engine.metric(alerted) - before[1],
    )


@pytest.fixture(scope="module")
def checker(start_engine, daemon):
    """Its pages and its chunks of prefill are not those of `plain`."""
    config = kvd_config(daemon.socket, verify=1)
    with start_engine(config, block_size=32, max_num_batched_tokens=200) as engine:
        yield engine


def test_a_sound_hit_is_computed_and_kept(checker, plain, prompt):
    tokens = prompt()
    plain.run(tokens)
    result, compared, differed = verified(checker, tokens)
    assert (result.tokens, result.loaded, compared, differed) == (greedy(tokens), 0, 4, 0)
    assert plain.run(tokens).loaded == 512
    assert verified(checker, prompt())[1:] == (0, 0)  # a miss


def test_only_the_blocks_from_a_wrong_one_on_are_dropped(checker, plain, prompt):
    def spoil_the_rest(driver, tokens):
        driver.run(tokens[:257])
        driver.run_spoilt(tokens)

    tokens = prompt()
    plain.call(spoil_the_rest, tokens)
    result, _, differed = verified(checker, tokens)
    assert result.tokens == greedy(tokens) and differed > 0
    again = plain.run(tokens)  # with more, if the request outlasted its check and saved its own
    assert again.tokens == greedy(tokens) and again.loaded >= 256


def test_two_checkpoints_under_one_revision(start_engine, daemon, weights, prompt, tmp_path):
    """One tensor of the last layer differs, and only in the heads of the last of three ranks."""
    tuned = shutil.copytree(weights("gqa"), tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    values = tensors["model.layers.3.self_attn.v_proj.weight"]
    values[128:] = torch.randn(64, 384, generator=torch.Generator().manual_seed(1)) / 10
    save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    trusting = kvd_config(daemon.socket, revision="forced")
    checking = kvd_config(daemon.socket, revision="forced", verify=1.0)
    with (
        start_engine(trusting, model=tuned) as other,
        start_engine(checking, tensor_parallel_size=3) as engine,
    ):
        tokens = prompt()
        assert other.run(tokens).tokens != greedy(tokens)
        result, compared, differed = verified(engine, tokens)
        assert (result.tokens, compared, differed) == (greedy(tokens), 4, 4)
        assert re.search(r"stored KV differs.*tokens 0 to 128.*layer 3", engine.log.read_text())
        assert verified(engine, tokens)[2] == 0  # they are gone, and by now it has saved its own
        assert verified(engine, tokens)[1:] == (4, 0)


@pytest.mark.parametrize(
    ("family", "args", "split"),
    [
        ("gqa", {"dtype": "bfloat16"}, {"tensor_parallel_size": 3}),
        ("window", {"dtype": "bfloat16"}, {"pipeline_parallel_size": 2}),
    ],
)
def test_rounding_is_no_mismatch(start_engine, daemon, prompt, family, args, split):
    with (
        start_engine(kvd_config(daemon.socket), family, max_num_batched_tokens=96, **args) as one,
        start_engine(kvd_config(daemon.socket, verify=1), family, **args, **split) as other,
    ):
        tokens = prompt(500)
        tokens += one.run(tokens, count=60).tokens  # some of the KV is decode's
        assert verified(other, tokens)[1:] == (4, 0)
        spoilt = prompt()
        one.run_spoilt(spoilt)
        assert verified(other, spoilt)[2] > 0


def test_a_share_of_hits_is_verified(start_engine, daemon, plain, prompt):
    def loaded(driver, tokens):
        return [driver.run(tokens, count=1).loaded for _ in range(80)]

    tokens = prompt(129)
    plain.run(tokens)
    with start_engine(kvd_config(daemon.socket, verify=0.25)) as engine:
        computed = engine.call(loaded, tokens).count(0)
        assert 2 <= computed <= 42  # else, once in ten million runs
        assert engine.metric("kvd_verified_blocks") == computed


@pytest.mark.parametrize("share", [-0.1, 1.5, float("nan"), "0.1", True, None])
def test_a_bad_share_is_refused(share):
    with pytest.raises(kvd.InvalidRequest, match=r"verify=.*from 0 to 1"):
        Settings(verify=share)
