"""Reads a worker's KV tensors as kvd shards and layouts, or refuses them by name."""

import re
from typing import Any, NamedTuple

import torch
from vllm.distributed import parallel_state

from kvd import Shard
from kvd.connectors.vllm.compat import CacheGroup, cpu_kernel
from kvd.connectors.vllm.messages import Kind, Part
from kvd.connectors.vllm.settings import refuse
from kvd.connectors.vllm.worker.rows import read_rows
from kvd.connectors.vllm.worker.states import read_states, state_note

# Back ends whose [B, H, N, C] tensor means what it says: a row of C elements is one token of one
# head, be it K then V, or a latent, with or without inline scales. Classes, since `get_name()`
# is not unique.
ROW_BACKENDS = {
    "AiterFlashAttentionBackend",
    "AiterMLABackend",
    "AiterTritonMLABackend",
    "CPUMLABackend",
    "CutlassMLABackend",
    "FlashAttentionBackend",
    "FlashAttentionDiffKVBackend",
    "FlashAttnMLABackend",
    "FlashInferBackend",
    "FlashInferMLABackend",
    "FlashMLABackend",
    "FlexAttentionBackend",
    "RocmAiterUnifiedAttentionBackend",
    "TritonAttentionBackend",
    "TritonAttentionDiffKVBackend",
    "TritonFlashAttentionBackend",
    "TritonFlashInferBackend",
    "TritonMLABackend",
    "XPUFlashAttnMLABackend",
}
OTHER_BACKEND = "choose another with --attention-backend, such as FLASH_ATTN or TRITON_ATTN"


class Position(NamedTuple):
    """A rank's place in its engine, and the model's facts that go with it."""

    tp: tuple[int, int]
    # vLLM's DCP group takes in the PCP ranks that split tokens; other PCP ranks are replicas.
    dcp: tuple[int, int]
    interleave: int
    kv_heads: int  # of the layer that has the most
    layers: int  # not counting draft layers


class Pages(NamedTuple):
    """All that `attach` needs for one part."""

    part: Part
    tensors: list[Any]
    layout: str
    page_tokens: int
    split: int  # the kernel's pages in one block of the table


def position_of(config: Any) -> Position:
    tp, dcp = parallel_state.get_tp_group(), parallel_state.get_dcp_group()
    draft = getattr(config.speculative_config, "draft_model_config", None)
    return Position(
        tp=(tp.rank_in_group, tp.world_size),
        dcp=(dcp.rank_in_group, dcp.world_size),
        interleave=config.parallel_config.cp_kv_cache_interleave_size,
        kv_heads=max(m.get_total_num_kv_heads() for m in (config.model_config, draft) if m),
        layers=config.model_config.get_total_num_hidden_layers(),
    )


def layer_notes(groups: list[CacheGroup], layers: dict[str, Any]) -> dict[str, tuple]:
    """What a layer's bytes mean, beyond their geometry: a state's make-up, or the KV's scales."""
    notes: dict[str, tuple] = {}
    for group in groups:
        for name, spec in group.specs.items():
            if group.state:
                notes[name] = (state_note(spec, layers[name]),)
            else:
                scales = (getattr(layers[name], f"_{x}_scale_float", 1.0) for x in "kv")
                notes[name] = (int(spec.kv_quant_mode), *map(float, scales))
    return notes


def read_pages(
    groups: list[CacheGroup],
    tensors: dict[str, torch.Tensor],
    layers: dict[str, Any],
    position: Position,
) -> list[Pages]:
    """A rank's tensors, as one `Pages` for each part. `layers` are vLLM's modules, by name."""
    found = []
    for table, group in enumerate(groups):
        if group.state:
            found += _state_pages(table, group, tensors, layers, position)
            continue
        by_kind: dict[tuple[Kind, str, int], list[tuple[int, Any]]] = {}
        for name, spec in group.specs.items():
            tensor = tensors[name]
            kind, layout, view = _attention(name, spec, tensor, layers[name], position)
            page_tokens = tensor.shape[-2]
            by_kind.setdefault(
                (kind._replace(window=group.window), layout, page_tokens), []
            ).append((layer_number(name, position.layers), view))
        dcp = position.dcp if group.dcp_sharded else (0, 1)
        span = group.block_size * dcp[1]
        for (kind, layout, page_tokens), members in by_kind.items():
            numbers = [number for number, _ in members]
            if len(set(numbers)) < len(numbers):
                refuse(f"layers that share a number: {sorted(group.specs)}")
            interleave = position.interleave if dcp[1] > 1 else 1
            shard = Shard(tp=position.tp, layers=numbers, dcp=dcp, interleave=interleave)
            split = group.block_size // page_tokens
            views = [view for _, view in members]
            found.append(Pages(Part(table, span, kind, shard), views, layout, page_tokens, split))
    return found


def layer_number(name: str, model_layers: int) -> int:
    """A layer's global number. Draft layers follow the model's, even if they are named from 0."""
    numbers = [int(word) for word in name.split(".") if word.isdigit()]
    if not numbers:
        refuse(f"the layer {name}, whose name has no number")
    is_draft = re.search(r"mtp|draft|eagle|nextn", name, re.IGNORECASE)
    return numbers[0] + (model_layers if is_draft and numbers[0] < model_layers else 0)


def _state_pages(
    table: int, group: CacheGroup, tensors: dict, layers: dict[str, Any], position: Position
) -> list[Pages]:
    numbers = {name: layer_number(name, position.layers) for name in group.specs}
    interleave = position.interleave if position.dcp[1] > 1 else 1
    found = []
    for kind, members, views in read_states(group.specs, tensors, layers, numbers, position.tp):
        if len(set(members)) < len(members):
            refuse(f"layers that share a number: {sorted(group.specs)}")
        shard = Shard(tp=position.tp, layers=members, dcp=position.dcp, interleave=interleave)
        found.append(Pages(Part(table, group.block_size, kind, shard), views, "BHD", 1, 1))
    return found


def _attention(
    name: str, spec: Any, tensor: torch.Tensor, layer: Any, position: Position
) -> tuple[Kind, str, Any]:
    backend = layer.get_attn_backend().__name__
    if backend != "CPUAttentionBackend" and backend not in ROW_BACKENDS:
        refuse(f"the pages of {backend} (layer {name})", OTHER_BACKEND)
    if tensor.ndim == 3:  # a latent, in versions that give it no head axis
        tensor = tensor.unsqueeze(1)
    if (
        spec.num_head_slots is not None
        or tensor.ndim != 4
        or tensor.shape[1] != spec.num_kv_heads
        or getattr(spec, "tokens_per_state", 1) != 1
        or spec.block_size % tensor.shape[2]
    ):
        refuse(
            f"{backend}'s packed pages of shape {tuple(tensor.shape)} (layer {name})",
            f"choose another --kv-cache-dtype, or {OTHER_BACKEND}",
        )
    dtype = str(tensor.dtype).removeprefix("torch.")
    kind = Kind(_all_heads(spec, position), tensor.shape[3], dtype)
    if backend in ROW_BACKENDS:
        rows = read_rows(tensor)
        return kind._replace(head_dim=rows.head_dim, planes=rows.planes), rows.layout, rows.tensor
    # Whatever its shape says, a (page, head) of the CPU kernel is all of K, then all of V.
    pages, heads, tokens, row = tensor.shape
    isa = cpu_kernel(layer, tensor)
    if isa != "vec" or tensor.element_size() == 1:
        return kind._replace(encoding=f"vllm-cpu-{isa}-{tokens}"), "BHND", tensor
    k, v = tensor.view(pages, heads, 2, tokens * row // 2).unbind(2)
    pair = k.unflatten(2, (row // 2, tokens)).transpose(2, 3), v.unflatten(2, (tokens, row // 2))
    return kind._replace(head_dim=row // 2, planes=2), "BHND", pair


def _all_heads(spec: Any, position: Position) -> int:
    """A layer's KV heads on all ranks.

    A rank with a single head may be a replica. Counting too many costs space, never bytes.
    """
    ranks = position.tp[1]
    if spec.num_kv_heads > 1:
        return spec.num_kv_heads * ranks
    is_latent = type(spec).__name__ == "MLAAttentionSpec"
    heads = 1 if is_latent else position.kv_heads
    return heads if ranks % heads == 0 else ranks
