"""The parts of vLLM's interface that differ between its versions."""

import re
from typing import Any, NamedTuple

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.engine import EngineCoreRequestType

from kvd.connectors.vllm.messages import Rule
from kvd.connectors.vllm.settings import Uncacheable, refuse

# Up to 0.28, a connector may ask for one tensor with all layers in it. Later it is a layout.
HAS_CROSS_LAYER_HOOKS = hasattr(base.KVConnectorBase_V1, "prefer_cross_layer_blocks")
# Without this, failed loads are reported by block, which only works for a single cache group.
HAS_TRANSFER_RESULTS = hasattr(base, "KVConnectorTransferResults")

ATTENTION_SPECS = {"AttentionSpec", "FullAttentionSpec", "MLAAttentionSpec"}


class CacheGroup(NamedTuple):
    """The layers of one rank that share a block table."""

    specs: dict[str, Any]
    block_size: int
    window: int | None = None
    state: bool = False
    dcp_sharded: bool = True
    rule: Rule = Rule.PLAIN


def cache_groups(kv_cache_config: Any) -> list[CacheGroup]:
    """One for each block table. Raises Uncacheable if a table's rule for resuming is unknown."""
    groups = kv_cache_config.kv_cache_groups
    if not groups:
        refuse("a model that has no KV cache")
    if len(groups) > 1 and not HAS_TRANSFER_RESULTS:
        refuse("a hybrid model on this vLLM release", "upgrade vLLM to 0.35")
    return [_group(g) if hasattr(g, "kv_cache_specs") else _older_group(g) for g in groups]


def _group(group: Any) -> CacheGroup:
    # By exact class: a subclass may resume from other blocks.
    manager, params = group.manager_cls.__name__, group.manager_config.params
    # A copy, because vLLM later adds the layers that only read another layer's KV.
    found = CacheGroup(dict(group.kv_cache_specs), group.block_size, dcp_sharded=group.dcp_sharded)
    if not group.enable_kv_transfer:  # vLLM fills it from another table
        return found._replace(specs={})
    if manager == "CrossAttentionManager":
        refuse("an encoder-decoder model")
    if manager == "HiSparseSourceManager":
        return found._replace(rule=Rule.HOST)
    if group.host_resident:
        raise Uncacheable(f"kvd does not know when {manager}'s pages reach the host")
    if manager in ("FullAttentionManager", "SinkFullAttentionManager"):
        return found
    if manager == "RSWAManager":
        return found._replace(rule=Rule.PROMPT)
    if manager == "MambaManager":
        return found._replace(state=True)
    if manager == "CircularBufferManager":
        return found._replace(rule=Rule.HANDOFF)
    if manager == "ChunkedLocalAttentionManager":
        return found._replace(window=params.attention_chunk_size, rule=Rule.CHUNK)
    if manager in ("SlidingWindowManager", "DFlashSlidingWindowManager"):
        rule = Rule.PLAIN if manager == "SlidingWindowManager" else Rule.DRAFT
        window = params.sliding_window + params.extra_retained_tokens
        return found._replace(window=window, rule=rule if group.prefix_cacheable else Rule.HANDOFF)
    raise Uncacheable(f"kvd does not know from which blocks {manager} resumes")


def _older_group(group: Any) -> CacheGroup:
    spec = group.kv_cache_spec
    if type(spec).__name__ not in ATTENTION_SPECS:
        refuse(f"layers of {type(spec).__name__} on this vLLM release", "upgrade vLLM to 0.35")
    if getattr(spec, "non_causal", False):  # later releases give it a scheduler of its own
        refuse("a PrefixLM model, whose KV depends on later tokens")
    if getattr(group, "host_resident", False):
        refuse("HiSparse on this vLLM release", "upgrade vLLM to 0.35")
    specs = dict.fromkeys(group.layer_names, spec)
    return CacheGroup(specs, spec.block_size, dcp_sharded=getattr(spec, "dcp_sharded", True))


def layers_of_cross_layer_tensor(
    tensor: torch.Tensor, backend: Any, kv_cache_config: Any
) -> dict[str, torch.Tensor]:
    """Views of each layer. vLLM hands the tensor over with its axes in memory order."""
    try:
        order = backend.get_kv_cache_stride_order(include_num_layers_dimension=True)
    except NotImplementedError:
        order = range(tensor.ndim)
    layers = tensor.permute([list(order).index(axis) for axis in range(tensor.ndim)])
    return {
        name: layer
        for layer, entry in zip(layers, kv_cache_config.kv_cache_tensors, strict=True)
        for name in entry.shared_by
    }


def cpu_kernel(layer: Any, pages: torch.Tensor) -> str:
    """The name of the kernel that packs this layer's [B, H, N, 2D] pages."""
    if hasattr(layer, "isa"):
        return layer.isa
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    return _get_attn_isa(layer.dtype, pages.shape[2], pages.shape[3] // 2, layer.kv_cache_dtype)


def reads_external_kv(request: Any) -> bool:
    """Whether a request may load. One for its prompt's logprobs has to compute the prompt."""
    if hasattr(request, "skip_reading_external_kv"):
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def fail_request(scheduler: Any, request_id: str, message: str) -> None:
    """Ends a waiting request with an error after this step, as vLLM does for a bad grammar."""
    failing = scheduler.grammar_compile_error_reqs
    if isinstance(failing, set):
        failing.add(request_id)
    else:
        from vllm.outputs import RequestError

        failing[request_id] = RequestError("kv_load_failed", message, retryable=True)


def without_dp_rank(name: str) -> str:
    """An engine's or an instance's id as all data-parallel ranks of its launch have it."""
    return re.sub(r"(_dp\d+)+$", "", name)


def has_encoding(scheduler: Any, identifier: str) -> bool:
    """Whether the engine's encoder cache holds a media item."""
    return identifier in getattr(scheduler.encoder_cache_manager, "cached", ())


def lookahead_tokens(config: Any) -> int:
    """How many of the tokens after it a draft layer's KV depends on."""
    if (speculative := config.speculative_config) is None:
        return 0
    if not hasattr(config, "num_hash_lookahead_tokens"):
        refuse("speculative decoding on this vLLM release", "upgrade vLLM to 0.35")
    if hasattr(speculative, "needs_eagle_block_drop"):
        # Up to 0.34, vLLM's own hashes may cover no lookahead: it then drops a hit's last block.
        return config.num_prefill_lookahead_tokens if speculative.needs_eagle_block_drop() else 0
    return config.num_hash_lookahead_tokens


def wake(core: Any) -> None:
    """Has an idle server ask for work again, from any thread. Without a loop there is no queue."""
    if inputs := getattr(core, "input_queue", None):
        inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))
