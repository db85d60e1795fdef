"""Where each element of a worker's region lies in its memory. Every layout is only strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from kvd.errors import InvalidRequest
from kvd.geometry import limits
from kvd.geometry.model import Space
from kvd.geometry.piece import PLAIN_ORDERS, Frame
from kvd.geometry.region import Region, members
from kvd.geometry.shard import Shard, Want, want_of


class Tensor(NamedTuple):
    """A strided array. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def extent(self, item_size: int) -> int:
        """The bytes from its first element to the end of its last."""
        return item_size + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))


class Strides(NamedTuple):
    page: int
    plane: int
    head: int
    token: int
    dim: int


# Some planes of one layer: the address, the first plane, the planes, and the fields of `Strides`.
# The garbage collector stops visiting flat tuples of numbers, but never named ones, and cached
# layouts have so many views that a full collection would be a long pause.
View = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """A worker's pages. `views` has them by global layer."""

    space: Space
    want: Want
    page_count: int
    page_tokens: int
    views: dict[int, tuple[View, ...]]

    @property
    def region(self) -> Region:
        return self.want.region

    @property
    def pages_per_key(self) -> int:
        return self.region.tokens.bit_count() // self.page_tokens

    def pages_for(self, length: int) -> int:
        """The pages that this worker's part of a block of `length` tokens takes."""
        return -(-self.region.first_tokens(length).tokens.bit_count() // self.page_tokens)

    @cached_property
    def aliased(self) -> bool:
        """Whether elements plainly share memory, as in an expanded or a repeated tensor."""
        views = [view for layer in self.views.values() for view in layer]
        heads, dim = self.region.heads.bit_count(), self.space.group.head_dim
        return len({view[0] for view in views}) < len(views) or any(
            size > 1 and stride == 0
            for _, _, planes, *strides in views
            for size, stride in zip(
                (self.page_count, planes, heads, self.page_tokens, dim),
                strides,
                strict=True,
            )
        )


def layout_of(
    space: Space, shard: Shard, letters: str, tensors: Sequence[Sequence[Tensor]]
) -> Layout:
    """Check tensors against the model, and describe them.

    Each entry of `tensors` is one tensor, or a K and a V. Axes are declared by `letters`, never
    guessed: with two KV heads, the plane and head axes look the same.
    """
    want = want_of(space, shard)
    layers = space.group.layers if shard.layers is None else shard.layers
    if unknown := sorted(set(layers) - set(space.group.layers)):
        raise InvalidRequest(
            f"group {space.group_name!r} has no layers {unknown}; "
            "the shard's `layers` must be global numbers of this group's layers"
        )
    expected = 1 if "L" in _checked_letters(letters) else len(layers)
    if len(tensors) != expected:
        raise InvalidRequest(
            f"{len(tensors)} tensors are given for {len(layers)} layers in layout {letters!r}; "
            f"give {expected}: one per layer, or a single one if the layout has L"
        )
    sizes = _sizes(space, want.region, letters, len(layers), tensors)
    views: dict[int, list[View]] = {layer: [] for layer in layers}
    for index, entry in enumerate(tensors):
        for plane, tensor in enumerate(entry):
            stride = dict(zip(letters, tensor.strides, strict=True))
            strides = tuple(stride.get(letter, 0) for letter in "BKHND")
            for offset, layer in enumerate(layers if "L" in letters else [layers[index]]):
                address = tensor.address + offset * stride.get("L", 0)
                views[layer].append((address, plane, sizes["K"], *strides))
    if want.packing:
        want = Want(want.region, want.packing._replace(page_tokens=sizes["N"]))
    return Layout(space, want, sizes["B"], sizes["N"], {n: tuple(v) for n, v in views.items()})


def dense_tensor(address: int, shape: Sequence[int], item_size: int) -> Tensor:
    strides = []
    for size in reversed(shape):
        strides.append(item_size)
        item_size *= size
    return Tensor(address, tuple(shape), tuple(reversed(strides)))


@lru_cache(1024)
def slot_layout(frame: Frame) -> Layout:
    """A slot, described as pages that begin at address 0."""
    layers, heads, tokens = (axis.bit_count() for axis in frame.region)
    group = frame.space.group
    page_tokens = frame.page_tokens or tokens
    sizes = {"L": layers, "H": heads, "K": group.planes, "D": group.head_dim}
    sizes |= {"B": tokens // page_tokens, "N": page_tokens}
    letters = PLAIN_ORDERS.get(frame.order, frame.order)
    tensor = dense_tensor(0, [sizes[letter] for letter in letters], frame.space.item_size)
    stride = dict(zip(letters, tensor.strides, strict=True))
    strides = tuple(stride[letter] for letter in "BKHND")
    views: dict[int, tuple[View, ...]] = {
        layer: ((index * stride["L"], 0, group.planes, *strides),)
        for index, layer in enumerate(members(frame.region.layers).tolist())
    }
    return Layout(frame.space, Want(frame.region, frame.packing), sizes["B"], page_tokens, views)


def _checked_letters(letters: str) -> str:
    if (
        not isinstance(letters, str)
        or not set("BD") <= set(letters) <= set("LBKNHD")
        or len(set(letters)) < len(letters)
    ):
        raise InvalidRequest(
            f"layout {letters!r} is not valid; give one letter per dimension, each once, from "
            "L (layer), B (page), K (plane), N (token), H (head) and D (head dimension), "
            "with B and D among them"
        )
    return letters


def _sizes(
    space: Space, region: Region, letters: str, layers: int, tensors: Sequence[Sequence[Tensor]]
) -> dict[str, int]:
    """The size of each axis, which all tensors agree on."""
    group = space.group
    paired = len(tensors[0]) == 2
    if any(len(entry) != 1 + paired for entry in tensors):
        raise InvalidRequest("give one tensor for every layer, or a (K, V) pair for every layer")
    if paired and ("K" in letters or group.planes != 2):
        raise InvalidRequest(
            f"(K, V) pairs do not fit layout {letters!r} with planes={group.planes}; "
            "pairs need planes=2 and a layout without K"
        )
    shape = tensors[0][0].shape
    for tensor in (tensor for entry in tensors for tensor in entry):
        if not len(tensor.shape) == len(tensor.strides) == len(letters):
            raise InvalidRequest(
                f"a tensor of shape {tensor.shape} has {len(tensor.shape)} dimensions and layout "
                f"{letters!r} has {len(letters)}; give one letter and one stride per dimension"
            )
        if tensor.shape != shape or min(shape) < 1:
            raise InvalidRequest(
                f"tensors have shapes {shape} and {tensor.shape}; all need one shape, not empty"
            )
    sizes = dict.fromkeys("KNH", 1) | {"L": layers} | dict(zip(letters, shape, strict=True))
    expected = {
        "L": (layers, "layers"),
        "K": (1 if paired else group.planes, "planes"),
        "H": (region.heads.bit_count(), f"of the model's {group.kv_heads} KV heads"),
        "D": (group.head_dim, "elements in a head (head_dim)"),
    }
    for letter, (size, what) in expected.items():
        if sizes[letter] != size:
            raise InvalidRequest(
                f"shape {shape} in layout {letters!r} has {letter}={sizes[letter]}, but this "
                f"shard holds {size} {what}; fix the layout, the shard or the model"
            )
    _check_tokens(space, region.tokens.bit_count(), letters, sizes)
    return sizes


def _check_tokens(space: Space, tokens: int, letters: str, sizes: dict[str, int]) -> None:
    if space.group.state:
        if sizes["N"] != 1:
            raise InvalidRequest(f"a state has no tokens, but N={sizes['N']}; leave N out")
    elif "N" not in letters:
        raise InvalidRequest(f"layout {letters!r} has no N; only a state group may leave it out")
    elif tokens % sizes["N"]:
        raise InvalidRequest(
            f"this shard holds {tokens} of a block's {space.block_tokens} tokens, which is no "
            f"whole number of {sizes['N']}-token pages; choose a block_tokens that gives one"
        )
    elif tokens // sizes["N"] * sizes["L"] > limits.MAX_PAGES_PER_BLOCK:
        raise InvalidRequest(
            f"a block takes {tokens // sizes['N']} pages in each of {sizes['L']} layers, over "
            f"the limit of {limits.MAX_PAGES_PER_BLOCK} in all; choose a smaller block_tokens"
        )
