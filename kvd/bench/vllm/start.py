"""What knowing 4 GiB of weights adds to an engine's start."""

import dataclasses
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kvd.bench.report import Result
from kvd.bench.timing import timed
from kvd.bench.vllm.setup import Setup
from kvd.connectors.common.digests import DigestCache

# Eight layers of Llama-8B's size, under the benchmark's own vocabulary.
_SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 8,
}


def start(setup: Setup) -> list[Result]:
    """The files are in the page cache, where an engine that has just loaded them leaves them."""
    folder = setup.logs / "weights"
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(setup.model, **_SHAPE)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weights in model.to_empty(device="cpu").parameters():
        weights.data.fill_(0.01)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(setup.model).save_pretrained(folder)
    del model, weights

    began = time.perf_counter()
    with dataclasses.replace(setup, model=str(folder), tokens=129).serve(None) as server:
        server.ready()
        without = time.perf_counter() - began
    files, cache = list(folder.glob("*.safetensors")), DigestCache(setup.logs, "TMPDIR")
    size = sum(file.stat().st_size for file in files) / 2**30
    return [
        Result(
            f"knowing {size:.1f} GiB of weights, the {which} time",
            timed(lambda: cache.digests(files)),
            "a start without kvd",
            without,
            "s",
        )
        for which in ("first", "second")
    ]
