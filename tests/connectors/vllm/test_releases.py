"""The proof for the shared name: real engines of two vLLM releases, on one daemon.

What each stores is compared with transformers' own cache, which is KV format 1.
"""

import json
from functools import partial

import pytest
import torch

import kvd
from kvd.connectors.common import families
from kvd.connectors.vllm.identity.release import TESTED
from tests import released
from tests.connectors.vllm import models
from tests.connectors.vllm.engines import PreviousRelease, kvd_config
from tests.connectors.vllm.scheduler.test_handoff import check_handoff
from tests.connectors.vllm.test_gate import check, write
from tests.specified import specified_keys, specified_name, specified_weights

FAMILIES = ["llama3", "mistral", "qwen2", "qwen3"]
SIZES = "hidden_size intermediate_size num_attention_heads num_hidden_layers num_key_value_heads"


@pytest.fixture(scope="module")
def start_previous(weights, tmp_path_factory):
    with PreviousRelease() as release:
        yield lambda connector, family, **args: release.engine(
            weights(family), connector, tmp_path_factory.mktemp("engine") / "log", **args
        )


def specified_model(folder, dtype):
    """The model as docs/names.md has any engine name it, from the checkpoint alone."""
    written = json.loads((folder / "config.json").read_text())
    fields = [*SIZES.split(), "rms_norm_eps", "tie_word_embeddings", "vocab_size"]
    config = {field: written[field] for field in fields}
    config["head_dim"] = written.get("head_dim", 64)
    for field, value in written["rope_parameters"].items():
        config[field] = value if field == "rope_type" else float(value)
    parts = {
        "architecture": written["architectures"][0],
        "weights": specified_weights(folder),
        "config": config,
        "dtype": dtype,
        "files": {},
        "engine": None,
        "format": 1,
    }
    group = {"layers": [0, 1, 2, 3], "kv_heads": 3, "head_dim": config["head_dim"], "dtype": dtype}
    group |= {"planes": 2, "window": None, "state": False, "encoding": ""}
    groups = {f"kv-3x2x{config['head_dim']}-{dtype}": group}
    return {"name": specified_name(parts), "block_tokens": 128, "groups": groups}


def stored(daemon, specified, tokens):
    """[layer, K or V, head, token, dimension] of the prompt's full blocks, as a client reads it."""
    ((name, group),), keys = specified["groups"].items(), specified_keys(specified, tokens, 512)
    model = kvd.Model(**specified | {"groups": {name: kvd.Group(**group)}})
    shape = 4, 2, len(keys), 3, 128, group["head_dim"]
    pages = torch.zeros(shape, dtype=getattr(torch, group["dtype"]))
    with kvd.connect(daemon.socket) as client:
        cache = client.attach(model, [tuple(layer) for layer in pages], layout="BHND")
        cache.get(keys, list(range(len(keys)))).result()
        client.remove(model, keys)
    return pages.transpose(2, 3).flatten(3, 4).float()


def computed(family, tokens):
    with torch.inference_mode():
        cache = models.build(family)(torch.tensor([tokens[:512]])).past_key_values
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])


def error(found, expected):
    """The largest of any layer's K or V, as a share of its norm."""
    return ((found - expected).flatten(2).norm(dim=2) / expected.flatten(2).norm(dim=2)).max()


def test_all_that_is_listed_is_tried():
    built = [models.build(family) for family in FAMILIES]
    assert {type(model).__name__ for model in built} == set(families.MODEL_TYPES)
    assert {m.config.rope_parameters["rope_type"] for m in built} == set(families.ROPE_TYPES)


@pytest.mark.parametrize("family", FAMILIES)
def test_releases_share(start_engine, start_previous, weights, daemon, prompt, family):
    connector, expected = kvd_config(daemon.socket), partial(models.greedy, family=family)
    specified, tokens = specified_model(weights(family), "float32"), prompt()
    with start_previous(connector, family) as old, start_engine(connector, family) as new:
        assert {old.releases()[0], new.releases()[0]} == TESTED
        for writer, reader in (old, new), (new, old):
            assert writer.run(tokens).loaded == 0
            assert error(stored(daemon, specified, tokens), computed(family, tokens)) < 1e-3
            check(reader, *write(writer, prompt, expected), expected)
            check_handoff(writer, reader, prompt, [200], expected)
            assert "kvd: the model has its shared name" in writer.log.read_text()


def test_releases_agree_in_bfloat16(start_engine, start_previous, weights, daemon, prompt):
    """Rounding may change greedy tokens here, so only the blocks are compared."""
    args = {"connector": kvd_config(daemon.socket), "family": "llama3", "dtype": "bfloat16"}
    specified, tokens = specified_model(weights("llama3"), "bfloat16"), prompt()
    with start_previous(**args) as old, start_engine(**args) as new:
        for writer, reader in (old, new), (new, old):
            assert (writer.run(tokens).loaded, reader.run(tokens).loaded) == (0, 512)
            found, expected = stored(daemon, specified, tokens), computed("llama3", tokens)
            assert error(found[:1], expected[:1]) < 0.02
            assert error(found, expected) < 0.15


def test_the_released_connector_keeps_its_own_blocks(start_engine, daemon, plain, prompt):
    with start_engine(kvd_config(daemon.socket), tree=released.tree()) as old:
        assert old.releases()[1] == released.tree()
        good, spoilt = write(old, prompt)
        assert plain.run(spoilt)[:2] == (models.greedy(spoilt), 0)
        check(old, good, spoilt)
