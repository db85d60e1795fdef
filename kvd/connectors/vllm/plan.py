"""Joins the ranks' descriptions into one `kvd.Model`, the same however they split it."""

import math
from collections.abc import Sequence

import kvd
from kvd.connectors.common.digests import digest
from kvd.connectors.vllm.messages import Kind, Node, Part, Plan, Rank, Table
from kvd.connectors.vllm.settings import Settings, refuse
from kvd.connectors.vllm.worker.rows import DEFAULT_BLOCK_TOKENS, block_tokens_for


def make_plan(
    name: str, ranks: Sequence[Rank], settings: Settings, keeps_boundary_states: bool
) -> Plan:
    parts = [part for rank in ranks for part in rank.parts]
    layers: dict[Kind, dict[int, int]] = {}
    for part in parts:
        for layer in part.shard.layers or ():
            if layers.setdefault(part.kind, {}).setdefault(layer, part.table) != part.table:
                refuse(f"two caches of one kind in layer {layer}")
    if settings.verify and all(kind.state for kind in layers):
        refuse("verify on a model that has only recurrent state", "leave out verify")
    names = {kind: f"group{index}" for index, kind in enumerate(sorted(layers, key=repr))}
    groups = {names[k]: kvd.Group(layers=sorted(layers[k]), **k._asdict()) for k in layers}
    model = kvd.Model(
        f"{name}#{digest(_notes(ranks)).hex()[:16]}",
        block_tokens=_block_tokens(parts, settings, keeps_boundary_states),
        groups=groups,
    )
    tables = {p.table: Table(p.span, p.kind.window, p.kind.state) for p in parts}
    return Plan(model, names, tables, _nodes(ranks), settings.node())


def _notes(ranks: Sequence[Rank]) -> dict[str, tuple]:
    """All ranks' notes. Of scales that are kept per head, the largest stands for the layer."""
    notes: dict[str, tuple] = {}
    for rank in ranks:
        for layer, values in rank.notes.items():
            notes[layer] = tuple(map(max, notes.get(layer, values), values))
    return notes


def _block_tokens(parts: list[Part], settings: Settings, keeps_boundary_states: bool) -> int:
    # Without prefix caching, a state's one block spans the whole context, and sets no grid.
    sizes = [part.span for part in parts if keeps_boundary_states or not part.kind.state]
    sizes += [part.shard.dcp[1] * part.shard.interleave for part in parts]
    if any(part.kind.state for part in parts) and math.lcm(*sizes) > DEFAULT_BLOCK_TOKENS:
        # vLLM keeps few states, at the ends of its own blocks: a coarser grid would miss them.
        return block_tokens_for(sizes, settings.block_tokens or 1)
    return block_tokens_for(sizes, settings.block_tokens)


def _nodes(ranks: Sequence[Rank]) -> dict[str, Node]:
    members: dict[str, list[Rank]] = {}
    for rank in ranks:
        members.setdefault(rank.node, []).append(rank)
    return {
        node: Node(
            min(rank.number for rank in here),
            [part.shard for rank in here for part in rank.parts] if len(members) > 1 else None,
        )
        for node, here in members.items()
    }
