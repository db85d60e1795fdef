"""The models whose KV a test shows to be the same in every engine that takes the shared name.

These lists hold only what tests/connectors/vllm/test_releases.py and
tests/connectors/sglang/test_across_engines.py run.
"""

from collections.abc import Iterable, Mapping
from typing import Any

MODEL_TYPES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
# The numbers that each kind of RoPE takes, besides `rope_theta`.
ROPE_TYPES = {
    "default": set(),
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
    "yarn": {"factor", "original_max_position_embeddings"},
}

# Each field of config.json must be one of these: it joins the name,
SHAPING = {
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "tie_word_embeddings",
    "vocab_size",
}
# it has this value,
FIXED = {
    "attention_bias": False,
    "hidden_act": "silu",
    "mlp_bias": False,
    "rope_interleaved": False,
    "sliding_window": None,
    "use_mrope": False,
}
# `plain_config` reads it, or what transformers makes of it,
READ = {
    "head_dim",
    "layer_types",
    "max_window_layers",
    "model_type",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "use_sliding_window",
}
# or it leaves the KV alone. The name has the architecture and the dtype that the engine runs.
INERT = {
    "_attn_implementation_autoset",
    "_name_or_path",
    "architectures",
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "is_llama_config",
    "max_position_embeddings",
    "pad_token_id",
    "pretraining_tp",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
}


class Untested(Exception):
    """No test shows that engines write the same KV for something. The message names it."""


def plain_config(
    architecture: str, written: Iterable[str], config: Mapping[str, Any]
) -> dict[str, Any]:
    """What of a model's configuration shapes its KV, however it is spelt. Raises `Untested`.

    `written` names the fields of config.json and of its overrides. `config` has the values that the
    engine runs with, since a field that is left out may get another default in another release.
    """
    if architecture not in MODEL_TYPES:
        raise Untested(architecture)
    if unknown := set(written) - SHAPING - FIXED.keys() - READ - INERT:
        raise Untested(f"the fields {sorted(unknown)} of config.json")
    for field, usual in (FIXED | {"model_type": MODEL_TYPES[architecture]}).items():
        if config.get(field, usual) != usual:
            raise Untested(f"{field}={config[field]!r}")
    if kinds := set(config.get("layer_types") or ()) - {"full_attention"}:
        raise Untested(f"the layer types {sorted(kinds)}")
    if missing := SHAPING - config.keys():
        raise Untested(f"a configuration without {sorted(missing)}")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = _rope(config.get("rope_parameters") or {})
    return {field: config[field] for field in sorted(SHAPING)} | {"head_dim": head_dim} | rope


def _rope(parameters: Mapping[str, Any]) -> dict[str, Any]:
    kind = parameters.get("rope_type")
    numbers = {key: parameters[key] for key in sorted(parameters.keys() - {"rope_type", "type"})}
    if (
        kind not in ROPE_TYPES
        or numbers.keys() != {"rope_theta", *ROPE_TYPES[kind]}
        or not all(isinstance(number, int | float) for number in numbers.values())
    ):
        raise Untested(f"the RoPE {dict(parameters)}")
    return {"rope_type": kind} | {key: float(number) for key, number in numbers.items()}
