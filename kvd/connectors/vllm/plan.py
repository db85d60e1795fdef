"""Joins the ranks' descriptions into one `kvd.Model`, the same however they split it."""

import math
from collections.abc import Sequence

import kvd
from kvd.connectors.common.block_size import DEFAULT_BLOCK_TOKENS, block_tokens_for
from kvd.connectors.common.digests import digest
from kvd.connectors.common.group_names import group_name
from kvd.connectors.vllm.messages import Kind, Node, Part, Plan, Rank, Rule, Table
from kvd.connectors.vllm.settings import Settings, Uncacheable, refuse
from kvd.geometry.model import ITEM_SIZES

PLAIN_NOTE = (0, 1.0, 1.0)  # not quantized, and without scales
# Short windows that are this many times larger than the rest are saved for one in so many keys.
SPARSE_WINDOWS = 8


def make_plan(
    name: str, ranks: Sequence[Rank], settings: Settings, keeps_boundary_states: bool
) -> Plan:
    """Raises Uncacheable if a rank has no parts to offer, or the ranks' parts do not fit."""
    if why := next(filter(None, (rank.uncacheable for rank in ranks)), None):
        raise Uncacheable(why)
    parts = [part for rank in ranks for part in rank.parts]
    if settings.verify and not any(part.is_compared for part in parts):
        refuse(
            "verify on a model that has only recurrent state or packed pages", "leave out verify"
        )
    groups = {kind: _group(kind, layers) for kind, layers in _layers(parts).items()}
    names = {k: group_name(k.role or ("state" if k.state else "kv"), groups[k]) for k in groups}
    size = _block_tokens(parts, settings, keeps_boundary_states)
    notes = _notes(ranks) + _partial_windows(parts, size)
    model = kvd.Model(
        f"{name}#{digest(notes).hex()[:16]}" if notes else name,
        block_tokens=size,
        groups={names[kind]: groups[kind] for kind in sorted(groups, key=names.__getitem__)},
    )
    tables = _tables(parts, groups, model.block_tokens)
    return Plan(model, names, tables, _nodes(ranks), settings.node(), _shares(ranks))


def _layers(parts: list[Part]) -> dict[Kind, list[int]]:
    """The layers of each kind. A number must stand for one cache on all ranks."""
    caches: dict[Kind, dict[int, tuple[int, str]]] = {}
    for part in parts:
        for index, layer in enumerate(part.shard.layers or ()):
            cache = part.table, part.names[index] if part.names else ""
            if caches.setdefault(part.kind, {}).setdefault(layer, cache) != cache:
                raise Uncacheable(f"two caches of one kind have the layer number {layer}")
    return {kind: sorted(layers) for kind, layers in caches.items()}


def _group(kind: Kind, layers: list[int]) -> kvd.Group:
    fields = kind._asdict()
    del fields["role"]
    return kvd.Group(layers=layers, **fields)


def _notes(ranks: Sequence[Rank]) -> list[tuple]:
    """All ranks' notes, but the plain ones. Of scales per head, the largest stands for the layer.

    They go by the numbers in a layer's name, whose words differ between implementations.
    """
    notes: dict[str, tuple] = {}
    for rank in ranks:
        for layer, values in rank.notes.items():
            notes[layer] = tuple(map(max, notes.get(layer, values), values))
    numbered = [(_numbers(layer), values) for layer, values in sorted(notes.items())]
    return sorted((note for note in numbered if note[1] != PLAIN_NOTE), key=lambda note: note[0])


def _partial_windows(parts: list[Part], size: int) -> list[tuple]:
    """Each window that is shorter than a key, with its page size, which engines must agree on.

    Such a key may lack its first pages. Larger pages would take in a part of that gap, and vLLM's
    own cache would serve it to a request that branches off inside the key.
    """
    windows = {(p.kind.window, p.span) for p in parts if p.rule is not Rule.CHUNK}
    return sorted((window, span) for window, span in windows if window and window < size)


def _numbers(layer: str) -> list[int]:
    return [int(word) for word in layer.split(".") if word.isdigit()]


def _block_tokens(parts: list[Part], settings: Settings, keeps_boundary_states: bool) -> int:
    parts = [part for part in parts if part.rule is not Rule.HANDOFF]
    # Without prefix caching, a state's one block spans the whole context, and sets no grid.
    sizes = [part.span for part in parts if keeps_boundary_states or not part.kind.state]
    sizes += [part.shard.dcp[1] * part.shard.interleave for part in parts]
    if any(part.kind.state for part in parts) and math.lcm(*sizes) > DEFAULT_BLOCK_TOKENS:
        # vLLM keeps few states, at the ends of its own blocks: a coarser grid would miss them.
        return block_tokens_for(sizes, settings.block_tokens or 1)
    return block_tokens_for(sizes, settings.block_tokens)


def _tables(parts: list[Part], groups: dict[Kind, kvd.Group], size: int) -> dict[int, Table]:
    """vLLM's tables. A key holds all its tokens, even of a window that needs only the last few."""
    paged = {p.kind for p in parts if not p.kind.state}
    short = {kind for kind in paged if kind.window and kind.window <= size}

    def token_bytes(kinds: set[Kind]) -> int:
        return sum(
            len(groups[k].layers) * k.kv_heads * k.planes * k.head_dim * ITEM_SIZES[k.dtype]
            for k in kinds
        )

    is_sparse = token_bytes(short) > SPARSE_WINDOWS * token_bytes(paged - short) > 0
    every = dict.fromkeys(short if is_sparse else (), SPARSE_WINDOWS)
    return {
        p.table: Table(
            p.span, p.kind.window, p.kind.state, p.rule, every.get(p.kind, 1), p.page + 1
        )
        for p in sorted(parts, key=lambda part: (part.table, part.page))
    }


def _nodes(ranks: Sequence[Rank]) -> dict[str, Node]:
    members: dict[str, list[Rank]] = {}
    for rank in ranks:
        members.setdefault(rank.node, []).append(rank)
    nodes = {}
    for node, here in members.items():
        parts = [part for rank in here for part in rank.parts]
        shards = list(dict.fromkeys(part.shard for part in parts))
        reused = list(dict.fromkeys(p.shard for p in parts if p.rule is not Rule.HANDOFF))
        nodes[node] = Node(
            min(rank.number for rank in here),
            shards if len(members) > 1 else None,
            reused if reused != shards else None,
        )
    return nodes


def _shares(ranks: Sequence[Rank]) -> dict[tuple[int, int], tuple[int, ...]]:
    """Deals out the layers of each part that several ranks of a node hold alike."""
    replicas: dict[tuple, list[tuple[int, int]]] = {}
    for rank in ranks:
        for index, part in enumerate(rank.parts):
            shard, heads = part.shard, part.kind.kv_heads
            held = shard.tp[0] * heads // shard.tp[1], max(heads // shard.tp[1], 1), shard.dcp
            same = shard.layers, rank.node, part.table, part.kind, held
            replicas.setdefault(same, []).append((rank.number, index))
    shares = {}
    for (layers, *_), holders in replicas.items():
        count, size = len(holders), len(layers)
        for turn, holder in enumerate(sorted(holders) if count > 1 else ()):
            shares[holder] = layers[turn * size // count : (turn + 1) * size // count]
    return shares
