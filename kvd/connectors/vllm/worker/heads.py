"""How many KV heads a model's layers may have. A rank with one head cannot tell from its pages."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

_COUNTS = re.compile(r"(key_value|kv)_heads|attention_groups")


def most_kv_heads(models: Iterable[Any]) -> int:
    """A multiple of every layer's KV heads in these `ModelConfig`s.

    vLLM's own count can be less than a layer's, whose heads would then pass for replicas.
    """
    counts = (count for model in models for count in _counts(model))
    return math.lcm(*(count for count in counts if type(count) is int and count > 0))


def _counts(model: Any) -> Iterator[Any]:
    yield model.get_total_num_kv_heads()
    config = model.hf_text_config
    for field, value in vars(config).items():  # such as MiMo's swa_num_key_value_heads
        if _COUNTS.search(field):
            yield from value if isinstance(value, list | tuple) else [value]
    for block in getattr(config, "block_configs", None) or ():  # Nemotron NAS
        if size := getattr(getattr(block, "attention", None), "n_heads_in_group", None):
            yield config.num_attention_heads // size
