"""KV format 1 as docs/names.md specifies it: what any engine must store under a shared name."""

import json

import torch

import kvd
from tests.connectors.vllm import models
from tests.specified import specified_keys, specified_name, specified_weights

FAMILIES = ["llama3", "mistral", "qwen2", "qwen3"]
SIZES = "hidden_size intermediate_size num_attention_heads num_hidden_layers num_key_value_heads"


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
