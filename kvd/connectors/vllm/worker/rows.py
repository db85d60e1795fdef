"""What kvd asks of pages of plain rows, and how it reads them. This needs no vLLM."""

from typing import Any, NamedTuple

import torch


class Rows(NamedTuple):
    """One layer's pages as `attach` takes them, and the fields of their `Group`."""

    tensor: Any
    layout: str
    head_dim: int
    planes: int


def read_rows(tensor: torch.Tensor, is_pair: bool) -> Rows:
    """Reads vLLM's [B, H, N, C] tensor. If a row `is_pair` of K and V, each is a plane."""
    if is_pair:
        return Rows(tensor.unflatten(3, (2, -1)), "BHNKD", tensor.shape[3] // 2, 2)
    return Rows(tensor, "BHND", tensor.shape[3], 1)


def best_layout(mla: bool, hisparse: bool) -> str | None:
    """The layout with heads before tokens, in which any TP reads its heads by plain DMA.

    A latent has no heads, and HiSparse needs a layout of its own.
    """
    return None if mla or hisparse else "LBHNC"
