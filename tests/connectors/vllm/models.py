"""Small models with seeded random weights, and transformers as the oracle for their tokens."""

import json
import random
from functools import cache

import torch
import transformers as hf
from safetensors.torch import save_file

VOCAB = 768
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 384,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
    # Large weights make attention sharp, so that each token depends on all of the KV.
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
FAMILIES = {
    "gqa": (hf.LlamaConfig, {"head_dim": 64}),
    "llama3": (
        hf.LlamaConfig,
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 256,
            },
        },
    ),
    "mistral": (hf.MistralConfig, {"sliding_window": None, "head_dim": 128}),
    "qwen2": (
        hf.Qwen2Config,
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 2048,  # as Qwen has it: all of the context
            },
        },
    ),
    "qwen3": (hf.Qwen3Config, {"head_dim": 128}),
    "mla": (
        hf.DeepseekV2Config,
        {
            "num_key_value_heads": 6,
            "first_k_dense_replace": 4,
            "q_lora_rank": None,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
        },
    ),
    "window": (
        hf.Gemma3TextConfig,
        {
            "head_dim": 64,
            "query_pre_attn_scalar": 4,
            "sliding_window": 160,
            "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        },
    ),
    "exaone": (
        hf.Exaone4Config,
        {
            "sliding_window": 160,
            "sliding_window_pattern": "LG",
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
        },
    ),
    "chunked": (
        hf.Llama4TextConfig,
        {
            "head_dim": 64,
            "attention_chunk_size": 192,
            "intermediate_size_mlp": 384,
            "interleave_moe_layer_step": 0,
            "moe_layers": [],
            "use_qk_norm": False,
        },
    ),
    "mamba": (
        hf.GraniteMoeHybridConfig,
        {
            "layer_types": ["mamba", "attention", "mamba", "attention"],
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 384,
            "attention_multiplier": 0.125,
            "position_embedding_type": "rope",
            "mamba_n_heads": 12,
            "mamba_d_head": 64,
            "mamba_d_state": 32,
            "mamba_chunk_size": 32,
        },
    ),
    "nemotron": (
        hf.NemotronHConfig,
        {
            "hybrid_override_pattern": "M*M*",
            "num_key_value_heads": 1,
            "head_dim": 64,
            "mamba_num_heads": 8,
            "mamba_head_dim": 64,
            "ssm_state_size": 32,
            "n_groups": 2,
            "chunk_size": 32,
        },
    ),
}
# SGLang puts no floor under a time step.
FAMILIES["nemotron-sglang"] = hf.NemotronHConfig, FAMILIES["nemotron"][1] | {"time_step_min": 1e-9}


@cache
def build(family):
    config, changes = FAMILIES[family]
    torch.manual_seed(7)
    model = hf.AutoModelForCausalLM.from_config(config(**COMMON | changes)).eval()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as it is drawn, a recurrent state forgets within a few tokens
            weight.data -= 8
    if family in ("qwen2", "qwen3"):  # what sets them apart starts as 0 or 1, and would not show
        for name, weight in model.named_parameters():
            if name.endswith(("_proj.bias", "q_norm.weight", "k_norm.weight")):
                weight.data += torch.randn_like(weight) / 2
    return model


def prompt(seed, length):
    return random.Random(seed).choices(range(3, VOCAB), k=length)


def greedy(tokens, count=8, family="gqa"):
    with torch.inference_mode():
        output = build(family).generate(
            torch.tensor([tokens]), max_new_tokens=count, do_sample=False, eos_token_id=[]
        )
    return output[0, len(tokens) :].tolist()


def write_adapter(folder, seed, module="v_proj"):
    """A LoRA adapter for the family "gqa"."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(seed)
    stem = f"base_model.model.model.layers.0.self_attn.{module}"
    weights = {
        f"{stem}.lora_A.weight": torch.randn(8, 384) / 8,
        f"{stem}.lora_B.weight": torch.randn({"v_proj": 192, "o_proj": 384}[module], 8),
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": [module], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
