"""Which region of a block a worker holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from kvd.errors import InvalidRequest
from kvd.geometry import limits
from kvd.geometry.limits import whole_number
from kvd.geometry.model import Model, Space, layer_numbers, spaces_of
from kvd.geometry.region import Region, bits, span


@dataclass(frozen=True)
class Shard:
    """A worker's place in its engine. Pairs are (rank, size).

    `layers` are the global numbers of the worker's layers, in the order of its tensors.
    """

    tp: tuple[int, int] = (0, 1)
    layers: Sequence[int] | None = None
    dcp: tuple[int, int] = (0, 1)
    pcp: tuple[int, int] = (0, 1)
    interleave: int = 1

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            name: _rank_and_size(name, getattr(self, name)) for name in ("tp", "dcp", "pcp")
        }
        checked["interleave"] = whole_number(
            "interleave", self.interleave, 1, limits.MAX_BLOCK_TOKENS
        )
        if self.layers is not None:
            checked["layers"] = layer_numbers("the shard's layers", self.layers)
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _rank_and_size(name: str, pair: Any) -> tuple[int, int]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidRequest(f"{name} is {pair!r}; give a pair (rank, size)")
    size = whole_number(f"the {name} size", pair[1], 1, 1 << 16)
    return whole_number(f"the {name} rank", pair[0], 0, size - 1), size


class Packing(NamedTuple):
    """How tokens were dealt into pages whose inner order only a vendor's kernel knows."""

    ranks: int
    interleave: int
    page_tokens: int = 0  # 0 where it is not known, as in a lookup

    def admits(self, other: "Packing") -> bool:
        return self[:2] == other[:2] and self.page_tokens in (0, other.page_tokens)


class Want(NamedTuple):
    """A region that someone asks for. With `packing`, only pieces packed so will serve."""

    region: Region
    packing: Packing | None = None


def want_of(space: Space, shard: Shard) -> Want:
    """The shard's region. Layers of other groups are left out."""
    return _want(space, shard, space.whole.layers & _layer_bits(shard))


def _layer_bits(shard: Shard) -> int:
    return -1 if shard.layers is None else bits(shard.layers)


def _want(space: Space, shard: Shard, layers: int) -> Want:
    region = Region(layers, _heads(space, shard), _tokens(space, shard))
    if not space.group.encoding or space.group.state:
        return Want(region)
    ranks = shard.pcp[1] * shard.dcp[1]
    return Want(region, Packing(ranks, shard.interleave if ranks > 1 else 1))


Wants = dict[Space, tuple[Want, ...]]


@lru_cache(256)
def wants_of(model: Model, shards: tuple[Shard, ...]) -> Wants:
    """What these shards hold of each group; with no shards, all of it. Do not change the result."""
    spaces = spaces_of(model)
    if not shards:
        return {space: (Want(space.whole),) for space in spaces}
    known = {layer for space in spaces for layer in space.group.layers}
    wants: dict[Space, dict[Want, None]] = {}
    for shard in shards:
        if unknown := sorted(set(shard.layers or ()) - known):
            raise InvalidRequest(f"the model has no layers {unknown}; fix the shard's `layers`")
        own = _layer_bits(shard)
        for space in spaces:
            if layers := own & space.whole.layers:
                wants.setdefault(space, {})[_want(space, shard, layers)] = None
    return {space: tuple(found) for space, found in wants.items()}


@lru_cache(256)
def joined(wants: tuple[Want, ...]) -> tuple[Want, ...]:
    """The same cells in as few regions as is easy: a node's ranks mostly add up to one."""
    for axis in range(len(Region._fields)):
        merged: dict[tuple[Any, ...], int] = {}
        for region, packing in wants:
            rest = region[:axis], region[axis + 1 :], packing
            merged[rest] = merged.get(rest, 0) | region[axis]
        wants = tuple(
            Want(Region._make((*before, members, *after)), packing)
            for (before, after, packing), members in merged.items()
        )
    return wants


def _heads(space: Space, shard: Shard) -> int:
    rank, size = shard.tp
    heads = space.group.kv_heads
    if max(heads, size) % min(heads, size):
        raise InvalidRequest(
            f"{heads} KV heads cannot be dealt to {size} TP ranks; one must divide the other"
        )
    first = rank * heads // size
    return span(first, first + max(heads // size, 1))


def _tokens(space: Space, shard: Shard) -> int:
    if space.group.state:
        return 1
    ranks = shard.pcp[1] * shard.dcp[1]
    rank = shard.pcp[0] * shard.dcp[1] + shard.dcp[0]
    cycle = ranks * shard.interleave
    if space.block_tokens % cycle:
        raise InvalidRequest(
            f"block_tokens={space.block_tokens} is no multiple of {ranks} context-parallel ranks "
            f"x interleave {shard.interleave}; choose a block_tokens that is"
        )
    tokens = span(rank * shard.interleave, (rank + 1) * shard.interleave)
    while cycle < space.block_tokens:
        tokens, cycle = tokens | tokens << cycle, 2 * cycle
    return tokens & span(0, space.block_tokens)
