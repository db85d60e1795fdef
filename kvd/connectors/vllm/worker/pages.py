"""Reads a worker's KV tensors as kvd shards and layouts."""

import re
from collections import Counter
from typing import Any, NamedTuple

import torch
import vllm
from vllm.distributed import parallel_state

from kvd import Shard
from kvd.connectors.common.digests import digest
from kvd.connectors.vllm.compat import CacheGroup
from kvd.connectors.vllm.messages import Kind, Part, Rule
from kvd.connectors.vllm.settings import Uncacheable
from kvd.connectors.vllm.worker.formats import (
    Place,
    View,
    backend_name,
    read_attention,
    read_state_page,
)
from kvd.connectors.vllm.worker.heads import most_kv_heads
from kvd.connectors.vllm.worker.states import read_states

# Caches that are only handed off are numbered apart, so that a lookup's shards can leave them out.
REPLAYED_LAYERS, RING_LAYERS = 3072, 3584
RING_SPAN = 1 << 31  # a ring's one block stands for the whole context


class Position(NamedTuple):
    """A rank's place in its engine, and the model's facts that go with it."""

    tp: tuple[int, int]
    # vLLM's DCP group takes in the PCP ranks that split tokens; other PCP ranks are replicas.
    dcp: tuple[int, int]
    interleave: int
    kv_heads: int  # a multiple of every layer's
    layers: int  # not counting draft layers
    stages: int = 1
    state_by_head: bool = True  # its daemon can deal out the heads of a state
    drafts: frozenset[str] = frozenset()  # the names of the layers that vLLM calls a drafter's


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
    layers = config.compilation_config.static_forward_context
    return Position(
        tp=(tp.rank_in_group, tp.world_size),
        dcp=(dcp.rank_in_group, dcp.world_size),
        interleave=config.parallel_config.cp_kv_cache_interleave_size,
        kv_heads=most_kv_heads(filter(None, (config.model_config, draft))),
        layers=config.model_config.get_total_num_hidden_layers(),
        stages=config.parallel_config.pipeline_parallel_size,
        drafts=frozenset(name for name in layers if getattr(layers[name], "is_draft_layer", False)),
    )


def layer_notes(groups: list[CacheGroup], layers: dict[str, Any]) -> dict[str, tuple]:
    """What a layer's bytes mean, beyond their geometry: the KV's quantization and scales."""
    notes: dict[str, tuple] = {}
    for group in groups:
        for name, spec in group.specs.items():
            if not _is_known_state(group):
                scales = (getattr(layers[name], f"_{x}_scale_float", 1.0) for x in "kv")
                notes[name] = (int(getattr(spec, "kv_quant_mode", 0)), *map(float, scales))
    return notes


def read_pages(
    groups: list[CacheGroup],
    tensors: dict[str, torch.Tensor],
    layers: dict[str, Any],
    position: Position,
) -> list[Pages]:
    """A rank's tensors, as one `Pages` for each part. `layers` are vLLM's modules, by name."""
    found = []
    views: dict[str, list[View]] = {}
    for table, group in enumerate(groups):
        if _is_known_state(group):
            found += _state_pages(table, group, tensors, layers, position)
        else:
            for name, spec in group.specs.items():
                views[name] = _views(group, spec, tensors[name], layers.get(name), position)
    _tell_apart(views, position)
    for table, group in enumerate(groups):
        alike: dict[View, dict[str, Any]] = {}
        for name in filter(views.__contains__, group.specs):
            for view in views[name]:
                alike.setdefault(view._replace(tensor=None), {})[name] = view.tensor
        found += [_pages(table, group, *each, position) for each in alike.items()]
    return found


def layer_number(name: str, position: Position) -> int:
    """A layer's global number. Draft layers follow the model's, even if named like one of them."""
    number = next((int(word) for word in name.split(".") if word.isdigit()), 0)
    is_draft = name in position.drafts or re.search(r"mtp|draft|eagle|nextn", name, re.IGNORECASE)
    return number + (position.layers if is_draft and number < position.layers else 0)


def _views(
    group: CacheGroup, spec: Any, tensor: torch.Tensor, layer: Any, position: Position
) -> list[View]:
    if group.state:
        return [_unknown_state(spec, tensor, layer, position)]
    is_dealt = group.dcp_sharded and position.dcp[1] > 1
    place = Place(
        position.tp,
        position.kv_heads,
        position.dcp if is_dealt else (0, 1),
        position.interleave,
        position.stages,
    )
    if group.rule is Rule.HANDOFF:
        return _handoff_views(group, read_state_page(spec, tensor, layer, place), place)
    views = read_attention(spec, tensor, layer, place)
    kinds = (view.kind._replace(window=group.window, role=view.kind.role or "kv") for view in views)
    return [view._replace(kind=kind) for view, kind in zip(views, kinds, strict=True)]


def _handoff_views(group: CacheGroup, view: View, place: Place) -> list[View]:
    """A ring's block, or each page of a replayed window, as a state under a hand-off's last key.

    An earlier key would not do for a window. Some layers compute only the last window of a prompt,
    so its pages hold what another prompt with that key needs only in part.
    """
    if not group.window:
        return [view._replace(kind=view.kind._replace(role="ring"))]
    count = -(-(group.window - 1) // (group.block_size * place.dcp[1])) + 1
    return [
        view._replace(kind=view.kind._replace(role=f"replayed{page + 1}of{count}"), page=page)
        for page in range(count)
    ]


def _tell_apart(views: dict[str, list[View]], position: Position) -> None:
    """Numbers the roles of a layer's second and further caches of one kind."""
    seen: Counter[tuple[Kind, int]] = Counter()
    for name in sorted(views):
        for index, view in enumerate(views[name]):
            cache = view.kind, layer_number(name, position)
            seen[cache] += 1
            if seen[cache] > 1:
                kind = view.kind._replace(role=f"{view.kind.role}{seen[cache]}")
                views[name][index] = view._replace(kind=kind)


def _pages(
    table: int, group: CacheGroup, view: View, tensors: dict[str, Any], position: Position
) -> Pages:
    """The layers of a table that all have this `view`."""
    dcp = position.dcp if group.dcp_sharded else (0, 1)
    first, span, split = 0, group.block_size * dcp[1], group.block_size // view.page_tokens
    if group.rule is Rule.HANDOFF:
        first, span = (REPLAYED_LAYERS, span) if group.window else (RING_LAYERS, RING_SPAN)
    if view.kind.state:
        dcp, split = (0, 1), 1
    numbers = [first + layer_number(name, position) for name in tensors]
    interleave = position.interleave if dcp[1] > 1 else 1
    shard = Shard(tp=view.tp, layers=numbers, dcp=dcp, interleave=interleave)
    names = tuple(tensors)
    part = Part(
        table, span, view.kind, shard, group.rule, names, view.is_numbers, view.unknown, view.page
    )
    return Pages(part, list(tensors.values()), view.layout, view.page_tokens, split)


def _unknown_state(spec: Any, tensor: torch.Tensor, layer: Any, position: Position) -> View:
    pages, name = tensor.view(len(tensor), -1).view(torch.uint8), type(spec).__name__
    # Its shapes and types are in no name, and may differ between pages of one size.
    make_up = digest([repr(spec), backend_name(layer)]).hex()[:16]
    split = f"tp{position.tp[1]}-pp{position.stages}-dcp{position.dcp[1]}"
    encoding = f"vllm-{name}-{make_up}-{vllm.__version__}-{split}"
    kind = Kind(
        position.tp[1], pages.shape[1], "uint8", state=True, encoding=encoding, role="state"
    )
    return View(kind, "BD", pages, position.tp, 1, False, name)


def _is_known_state(group: CacheGroup) -> bool:
    return group.state and all(type(spec).__name__ == "MambaSpec" for spec in group.specs.values())


def _state_pages(
    table: int, group: CacheGroup, tensors: dict, layers: dict[str, Any], position: Position
) -> list[Pages]:
    numbers = {name: layer_number(name, position) for name in group.specs}
    interleave = position.interleave if position.dcp[1] > 1 else 1
    found = []
    states = read_states(group.specs, tensors, layers, numbers, position.tp, position.state_by_head)
    for kind, members, views in states:
        if len(set(members)) < len(members):
            raise Uncacheable(f"two states of one kind are in one of {sorted(group.specs)}")
        shard = Shard(tp=position.tp, layers=members, dcp=position.dcp, interleave=interleave)
        found.append(Pages(Part(table, group.block_size, kind, shard), views, "BHD", 1, 1))
    return found
