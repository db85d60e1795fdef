"""Chooses how a writer's slots lie.

A slot keeps its writer's pages whole where that saves a permute worth saving, so that only a reader
of another geometry pays for one.
"""

from functools import lru_cache

from kvd.geometry.layout import Layout, Strides
from kvd.geometry.piece import PLAIN_ORDERS, Frame, frames_of


@lru_cache(256)
def frames_for(layout: Layout, host_layout: str, dma_run: int | None) -> tuple[Frame, ...]:
    """The frames of a writer's slots. `host_layout` is auto, HND or NHD.

    `dma_run` is the shortest run that is worth a DMA entry, or None if the CPU copies.
    """
    order, page_tokens = host_layout, 0
    if host_layout == "auto":
        order, page_tokens = _simplest(layout, _order_for(layout, dma_run))
    return frames_of(layout.space, layout.region, order, layout.want.packing, page_tokens)


def _order_for(layout: Layout, dma_run: int | None) -> str:
    sizes, strides = _sizes(layout), _strides(layout)
    by_stride = sorted("LHKN", key=lambda axis: -strides[axis])
    dense, run = "", layout.space.item_size
    for axis in ["D", *reversed(by_stride)]:
        size = layout.space.group.head_dim if axis == "D" else sizes[axis]
        if size > 1 and strides[axis] != run:
            break
        dense, run = axis + dense, run * size
    if dma_run and run >= dma_run:
        # What is dense in the worker's page stays so. The other axes go around it.
        return "".join(axis for axis in "LBHKN" if axis not in dense) + dense
    # Heads go first, which gives other splits of them the longest runs, on a network too.
    if sizes["N"] > 1 and (sizes["H"] == 1 or strides["H"] > strides["N"]):
        return "LBHNKD" if strides["K"] < strides["N"] else "LBHKND"
    return PLAIN_ORDERS["HND"]


def _simplest(layout: Layout, order: str) -> tuple[str, int]:
    """An order and its pages' tokens: a plain order if that lies the same, as all peers know it."""
    sizes = _sizes(layout)

    def axes(letters: str) -> str:
        """Pages that follow each other's tokens are only more tokens."""
        kept = "".join(axis for axis in letters if sizes.get(axis, 1) > 1)
        return kept.replace("BN", "N").replace("B", "N" if sizes["N"] == 1 else "B")

    for name, letters in PLAIN_ORDERS.items():
        if axes(letters) == axes(order):
            return name, 0
    return order, layout.page_tokens


def _sizes(layout: Layout) -> dict[str, int]:
    return {
        "L": len(layout.views),
        "B": layout.pages_per_key,
        "H": layout.region.heads.bit_count(),
        "K": layout.space.group.planes,
        "N": layout.page_tokens,
    }


def _strides(layout: Layout) -> dict[str, int]:
    """Those of the first layer. Tensors that are apart count as further apart than any stride."""
    (first, *others), *later = (layout.views[layer] for layer in sorted(layout.views))
    apart, strides = 1 << 62, Strides(*first[3:])
    layers = later[0][0][0] - first[0] if later else apart
    return {
        "L": layers if layers > 0 else apart,
        "K": apart if others else strides.plane,
        "H": strides.head,
        "N": strides.token,
        "D": strides.dim,
    }
