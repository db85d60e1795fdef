"""Reads recurrent layers' pages by head, so that engines of any TP share them.

A page holds a convolution state and then a recurrent one. The first has a column for each channel
of three projections (q, k, v, or Mamba2's x, B, C), and TP deals out each projection's heads on its
own. So a layer has a place in three groups: the paired projections, the third, and the recurrent
state. Where that is not known to hold, each rank's page is stored as one head.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

import kvd
from kvd.connectors.common.logs import log
from kvd.connectors.vllm.messages import Kind
from kvd.connectors.vllm.settings import Settings
from kvd.geometry.limits import MAX_LAYERS
from kvd.geometry.model import dtype_name

MAMBA2 = "MambaMixer2"
# Layers whose convolution runs over q, k and v, in that order. Classes, since `mamba_type` does
# not tell: Nemotron Shortcut's mixer has the same type, and other projections.
DELTA_NETS = {
    "BailingMoeV3KimiDeltaAttention",
    "Glm5NextLinearAttention",
    "KimiGatedDeltaNetAttention",
    "KimiK3DeltaAttention",
    "OlmoHybridGatedDeltaNetAttention",
    "QwenGatedDeltaNetAttention",
}
# In the layout SD, a head's channels lie in several rows: one for each of the last tokens, and for
# each draft token. A group has no axis for those, so row r of layer n is its layer n + r * this.
ROW_STEP = 256


class State(NamedTuple):
    """Some layers' [B, H, D] views of one kind, as `attach` takes them."""

    kind: Kind
    layers: list[int]
    views: list[Any]


class _Split(NamedTuple):
    """Where the paired projections lie among a rank's channels, and how TP deals them."""

    first: bool  # they come before the third
    heads: int  # of each, on this rank
    all_heads: int


def daemon_deals_heads(settings: Settings) -> bool:
    """Whether the daemon takes a state's heads from any TP. Older ones want one for each rank.

    One that does not answer is taken to be of this release.
    """
    model = kvd.Model(
        "kvd-probe", block_tokens=1, layers=1, kv_heads=2, head_dim=1, dtype="uint8", state=True
    )
    try:
        with kvd.connect(settings.socket, timeout=settings.timeout) as client:
            client.lookup(model, [], shard=kvd.Shard())
    except kvd.InvalidRequest:
        log.warning(
            "kvd: this daemon is too old to split recurrent state, so the engine shares only with "
            "those of the same TP on such daemons. Upgrade the daemon, then restart the engine."
        )
        return False
    except kvd.Error:
        pass
    return True


def read_states(
    specs: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    layers: dict[str, Any],
    numbers: dict[str, int],
    tp: tuple[int, int],
    by_head: bool,
) -> list[State]:
    """The states of the layers in `specs`. All four dicts are by layer name.

    Without `by_head`, each rank's page is one head, even if it is a replica.
    """
    found: dict[Kind, State] = {}
    for name, spec in specs.items():
        pages = tensors[name].view(len(tensors[name]), -1)
        if split := by_head and _split(spec, layers[name]):
            parts = _by_head(pages, spec, split, tp[1])
        else:
            unpadded = pages[:, None, : spec.state_content_size_bytes]
            heads = 1 if by_head and spec.tp_replicated else tp[1]
            parts = [_part(heads, _page_encoding(spec), [unpadded])]
        for kind, rows in parts:
            state = found.setdefault(kind, State(kind, [], []))
            state.layers.extend(numbers[name] + row * ROW_STEP for row in range(len(rows)))
            state.views.extend(rows)
        if by_head and tp[0] == 0:
            _say_what_is_shared(type(layers[name]).__name__, bool(split or spec.tp_replicated))
    return list(found.values())


def _page_encoding(spec: Any) -> str:
    """What a page that moves whole is made of."""
    states = (
        f"{'x'.join(map(str, shape))}-{dtype_name(dtype)}"
        for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)
    )
    return "-".join([*states, get_conv_state_layout(), f"align{spec.state_alignment}"])


def _split(spec: Any, layer: Any) -> _Split | None:
    """How the layer's weights are sharded, which its state follows. None if that is unknown."""
    name = type(layer).__name__
    # ReplaySSM adds further states, whose cursors are outside the page.
    if name not in (MAMBA2, *DELTA_NETS) or [len(shape) for shape in spec.shapes] != [2, 3]:
        return None
    conv, (heads, value_dim, key_dim) = spec.shapes
    rows, channels = conv if get_conv_state_layout() == "SD" else conv[::-1]
    paired, rest = divmod(channels - heads * value_dim, 2 * key_dim)
    if rest or paired < 1 or rows * ROW_STEP > MAX_LAYERS:
        return None
    if name in DELTA_NETS:
        return _Split(True, paired, paired * layer.tp_size)
    # Every rank has a copy of a model's only group of B and C. The shapes are the same as with a
    # group for each rank, and only the convolution's class tells the two apart.
    conv1d = type(getattr(layer.conv1d, "base_layer", layer.conv1d)).__name__  # under any LoRA
    if conv1d == "MergedColumnParallelLinear":
        return _Split(False, paired, paired * layer.tp_size)
    return _Split(False, 1, 1) if conv1d == "ColumnParallelLinear" and paired == 1 else None


def _by_head(
    pages: torch.Tensor, spec: Any, split: _Split, ranks: int
) -> list[tuple[Kind, list[Any]]]:
    conv, recurrent = _unpack(pages, spec)
    heads, value_dim, key_dim = spec.shapes[1]
    order = get_conv_state_layout()
    if order == "SD":
        conv = conv.transpose(1, 2)
    sizes = [split.heads * key_dim] * 2
    if split.first:
        *pair, third = conv.split([*sizes, heads * value_dim], dim=1)
    else:
        third, *pair = conv.split([heads * value_dim, *sizes], dim=1)

    def rows(projection: torch.Tensor, count: int) -> list[torch.Tensor]:
        """[B, channel, row] as [B, H, D] views. In the layout DS, one has all of a head's rows."""
        by_head = projection.unflatten(1, (count, -1))
        return list(by_head.unbind(3)) if order == "SD" else [by_head.view(len(pages), count, -1)]

    pairs = list(zip(*(rows(projection, split.heads) for projection in pair), strict=True))
    return [
        _part(split.all_heads, f"conv-qk-{order}", pairs),
        _part(heads * ranks, f"conv-v-{order}", rows(third, heads)),
        _part(heads * ranks, "recurrent", [recurrent.view(len(pages), heads, -1)]),
    ]


def _unpack(pages: torch.Tensor, spec: Any) -> Iterator[torch.Tensor]:
    """Each of the states in a page's bytes, in its own shape and type."""
    start = 0
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        yield pages[:, start : start + size].view(dtype).unflatten(1, shape)
        start += size + -size % spec.state_alignment


def _part(heads: int, encoding: str, rows: list[Any]) -> tuple[Kind, list[Any]]:
    """The kind of these [B, H, D] views, or pairs of views, of a model with so many heads."""
    planes = rows[0] if isinstance(rows[0], tuple) else rows[:1]
    size, dtype = planes[0].shape[2], dtype_name(planes[0].dtype)
    return Kind(heads, size, dtype, planes=len(planes), state=True, encoding=encoding), rows


@functools.cache
def _say_what_is_shared(layer: str, crosses: bool) -> None:
    if crosses:
        log.info(
            "kvd: the state of %s is shared across TP, between engines whose blocks have as many "
            "tokens. vLLM's choice can depend on TP: give them all the largest as --block-size",
            layer,
        )
    else:
        log.warning(
            "kvd: this model's KV is shared only between engines of the same TP, since kvd does "
            "not know how TP splits the state of %s as it is configured",
            layer,
        )
