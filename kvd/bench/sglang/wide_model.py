"""A sixteenth of Llama 3.1 8B, with random weights: 2 of its 32 layers, and as much of its head.

Every layer costs the same, so a ratio of times is about that of the whole model, on a CPU that
could not run that in minutes.
"""

from pathlib import Path

import torch


def write_wide_model(folder: Path) -> Path:
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=32 // 16,
        vocab_size=128256 // 16,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder
