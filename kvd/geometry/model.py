"""What a model's KV cache is, and the names of its blocks."""

import gc
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from kvd.errors import InvalidRequest
from kvd.geometry import limits
from kvd.geometry.key_chain import TOKEN_BYTES, hash_json, next_keys, root_key, token_bytes
from kvd.geometry.limits import whole_number
from kvd.geometry.region import Region, bits, span

# Raise this with any change to how keys or identities are made, or to what they cover.
KEY_SCHEME = 1
DEFAULT_GROUP = "default"
OPERATOR = ""  # the tenant of the main socket

# All models and shards share these ints: to free a million of their own would be a long pause.
_LAYERS = tuple(range(limits.MAX_LAYERS))
_MANY_LAYERS = 512

ITEM_SIZES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
    "int64": 8,
    "int32": 4,
    "int16": 2,
    "int8": 1,
    "uint8": 1,
}


def dtype_name(dtype: Any) -> str:
    """A torch dtype's name. The daemon has no torch, so the name alone is as good."""
    return str(dtype).removeprefix("torch.")


def _text(name: str, value: Any) -> str:
    try:
        if len(value.encode()) <= limits.MAX_NAME:
            return value
    except (AttributeError, UnicodeError):
        pass
    raise InvalidRequest(f"{name} must be a string of at most {limits.MAX_NAME} bytes of UTF-8")


def _kept(layers: list[int]) -> tuple[int, ...]:
    """A collection looks through each tuple of ints once. Hundreds of long ones would add up."""
    numbers = tuple(layers)
    if len(numbers) > _MANY_LAYERS:
        gc.collect(0)
    return numbers


def layer_numbers(name: str, layers: Any) -> tuple[int, ...]:
    try:
        numbers = _kept([_LAYERS[whole_number("a layer", n, 0, len(_LAYERS) - 1)] for n in layers])
    except TypeError:
        raise InvalidRequest(f"{name} is {layers!r}; give a list of layer numbers") from None
    if not numbers or len(set(numbers)) < len(numbers):
        raise InvalidRequest(f"{name} is {list(numbers)}; name at least one layer, and each once")
    return numbers


class Group:
    """Layers whose KV has one shape and one lifetime."""

    def __init__(
        self,
        *,
        layers: int | Sequence[int],
        kv_heads: int,
        head_dim: int,
        dtype: Any,
        planes: int = 2,
        window: int | None = None,
        state: bool = False,
        encoding: str = "",
    ) -> None:
        if isinstance(layers, int | np.integer):
            layers = range(whole_number("layers", layers, 1, limits.MAX_LAYERS))
        self.layers = layer_numbers("layers", layers)
        self.kv_heads = whole_number("kv_heads", kv_heads, 1, limits.MAX_HEADS)
        self.head_dim = whole_number("head_dim", head_dim, 1, 1 << 30)
        if dtype_name(dtype) not in ITEM_SIZES:
            raise InvalidRequest(f"dtype {dtype!r} is unknown; use one of {', '.join(ITEM_SIZES)}")
        self.dtype = dtype
        self.planes = whole_number("planes", planes, 1, 2)
        self.window = None if window is None else whole_number("window", window, 1, 1 << 31)
        self.state = bool(state)
        self.encoding = _text("encoding", encoding)
        if self.state and self.window:
            raise InvalidRequest("a state group has no tokens to slide over; leave `window` out")

    def _fields(self) -> dict[str, Any]:
        return vars(self) | {"layers": sorted(self.layers), "dtype": dtype_name(self.dtype)}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return f"Group({', '.join(f'{k}={v!r}' for k, v in self._fields().items())})"


@dataclass(frozen=True)
class Space:
    """One group of one model of one tenant: the namespace in which a key names a block."""

    identity: bytes
    model_name: str = field(compare=False)
    group_name: str = field(compare=False)
    block_tokens: int = field(compare=False)
    group: Group = field(compare=False)
    tenant: str = field(default=OPERATOR, compare=False)  # the identity covers it

    @cached_property
    def whole(self) -> Region:
        """All of a block. A state has no tokens, so it counts as one."""
        tokens = 1 if self.group.state else self.block_tokens
        return Region(bits(self.group.layers), span(0, self.group.kv_heads), span(0, tokens))

    @cached_property
    def item_size(self) -> int:
        return ITEM_SIZES[dtype_name(self.group.dtype)]

    def bytes_of(self, region: Region) -> int:
        return region.cells * self.group.planes * self.group.head_dim * self.item_size

    def needed(self, count: int) -> range:
        if self.group.state:
            return range(max(count - 1, 0), count)
        if self.group.window:
            return range(max(count - -(-self.group.window // self.block_tokens), 0), count)
        return range(count)


class Model:
    """All that gives KV bytes their meaning. Models that differ in anything share no block.

    Give either the keywords of one `Group`, or `groups`.
    """

    def __init__(
        self,
        name: str,
        *,
        block_tokens: int,
        groups: Mapping[str, Group] | None = None,
        **group: Any,
    ) -> None:
        self.name = _text("the model's name", name)
        if not name:
            raise InvalidRequest("the model's name is empty; give its name and revision")
        self.block_tokens = whole_number("block_tokens", block_tokens, 1, limits.MAX_BLOCK_TOKENS)
        self.groups = MappingProxyType(_checked_groups(groups, group))
        self._identify(KEY_SCHEME)

    def _identify(self, key_scheme: int, tenant: str = OPERATOR) -> None:
        self._key_scheme, self._tenant = key_scheme, tenant
        groups = {
            name: group._fields() | {"layers": _kept(sorted(group.layers))}
            for name, group in self.groups.items()
        }
        fields = [key_scheme, self.name, self.block_tokens, groups]
        is_long = sum(len(group.layers) for group in self.groups.values()) > limits.MAX_LAYERS
        # A tenant is an item of its own, so no choice of the other fields can imitate one.
        self._identity = hash_json([*fields, tenant] if tenant else fields, in_parts=is_long)
        self._spaces = {
            name: Space(
                hashlib.sha256(self._identity + name.encode()).digest(),
                self.name,
                name,
                self.block_tokens,
                group,
                tenant,
            )
            for name, group in self.groups.items()
        }

    def keys(
        self, token_ids: Sequence[int], *, salt: bytes = b"", partial: bool = False
    ) -> list[bytes]:
        """One key per full block. Each hashes its tokens and the key before it."""
        root, data = root_key(self._identity, salt), token_bytes(token_ids)
        keys = next_keys(root, data, self.block_tokens)
        return keys if partial else keys[: len(data) // TOKEN_BYTES // self.block_tokens]

    def needed(self, count: int, group: str | None = None) -> range:
        """Which of the first `count` blocks the group needs in order to resume after them."""
        return space_of(self, group).needed(whole_number("count", count, 0, 1 << 62))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        # Engines send a model to their worker processes, and a mapping proxy cannot travel.
        fields = self.name, self.block_tokens, dict(self.groups)
        return model_under, (self._key_scheme, *fields, self._tenant)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, block_tokens={self.block_tokens}, groups={dict(self.groups)})"


def model_under(
    key_scheme: int, name: str, block_tokens: int, groups: dict[str, Group], tenant: str = OPERATOR
) -> Model:
    """A tenant's model, from a program whose key scheme may be another than this release's."""
    model = Model(name, block_tokens=block_tokens, groups=groups)
    model._identify(key_scheme, tenant)
    return model


def tenant_of(model: Model) -> str:
    """Whose model it is. Only the daemon knows, from the socket on which the model came."""
    return model._tenant


def spaces_of(model: Model) -> list[Space]:
    return list(model._spaces.values())


def space_of(model: Model, group: str | None) -> Space:
    if group is None and len(model._spaces) == 1:
        return spaces_of(model)[0]
    if not isinstance(group, str) or group not in model._spaces:
        raise InvalidRequest(f"group is {group!r}; name one of the model's: {list(model.groups)}")
    return model._spaces[group]


def _checked_groups(groups: Any, keywords: dict[str, Any]) -> dict[str, Group]:
    if groups is None:
        try:
            return {DEFAULT_GROUP: Group(**keywords)}
        except TypeError as error:
            raise InvalidRequest(f"give `groups`, or the keywords of one: {error}") from None
    if keywords:
        raise InvalidRequest(f"{sorted(keywords)} are given beside `groups`; put them in a Group")
    if not isinstance(groups, Mapping) or not all(isinstance(g, Group) for g in groups.values()):
        raise InvalidRequest("groups must be a dict from names to kvd.Group")
    whole_number("the number of groups", len(groups), 1, limits.MAX_GROUPS)
    return {_text("a group's name", name): group for name, group in groups.items()}
