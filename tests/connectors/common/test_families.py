"""The shared name is the one of docs/names.md, and goes to nothing untested."""

import json
import re
from pathlib import Path

import pytest

from kvd.connectors.common.families import Untested, plain_config
from kvd.connectors.common.name_parts import NameParts
from tests.specified import specified_name

PAGE = (Path(__file__).parents[3] / "docs/names.md").read_text()
ROPE = {"rope_type": "default", "rope_theta": 1000000}
YARN = ROPE | {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
# Qwen3-0.6B, as transformers 5 holds it.
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "attention_bias": False,
    "attention_dropout": 0.0,
    "dtype": "bfloat16",
    "eos_token_id": 151645,
    "head_dim": 128,
    "hidden_act": "silu",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "layer_types": ["full_attention"] * 28,
    "max_position_embeddings": 40960,
    "max_window_layers": 28,
    "model_type": "qwen3",
    "num_attention_heads": 16,
    "num_hidden_layers": 28,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-06,
    "rope_parameters": ROPE,
    "sliding_window": None,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
    "vocab_size": 151936,
}


def name(architecture="Qwen3ForCausalLM", **changes):
    config = plain_config(architecture, CONFIG | changes, CONFIG | changes)
    return NameParts(architecture, "v1", config, "bfloat16", {}).name


def test_the_manuals_vector():
    stated, parts = re.search(r"this name is `(.*?)`:\n\n```json\n(.*?)```", PAGE, re.S).groups()
    assert name() == specified_name(json.loads(parts)) == stated


def test_only_what_shapes_kv_changes_the_name():
    assert name(eos_token_id=2, transformers_version="4.51.0", use_mrope=False) == name()
    assert name(rope_parameters=YARN | {"type": "yarn", "factor": 4.0}) == name(
        rope_parameters=YARN
    )
    changes = [
        {},
        {"rms_norm_eps": 1e-5},
        {"head_dim": None},
        {"num_hidden_layers": 4},
        {"rope_parameters": ROPE | {"rope_theta": 10000}},
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | {"factor": 2}},
    ]
    assert len({name(**change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architecture": "Qwen3MoeForCausalLM"}, "Qwen3Moe"),
        ({"model_type": "llama"}, "model_type"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"sliding_window": 4096}, "sliding_window"),
        ({"layer_types": ["sliding_attention"]}, "sliding_attention"),
        ({"rope_parameters": None}, "RoPE"),
        ({"rope_parameters": ROPE | {"rope_theta": None}}, "RoPE"),
        ({"rope_parameters": ROPE | {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": YARN | {"truncate": False}}, "truncate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_untested(change, cause):
    with pytest.raises(Untested, match=cause):
        name(**change)
