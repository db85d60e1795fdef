"""Pages as vLLM lays them out on a GPU by default, read as kvd's connector reads them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import kvd
from kvd.client.tensors import Pages
from kvd.connectors.common.block_size import block_tokens_for
from kvd.connectors.vllm.worker.rows import best_layout, read_rows

PAGE_TOKENS = 64
_VLLM_LAYOUT = "LBNHC"  # unless a connector asks for another
_DTYPES = {"bf16": torch.bfloat16, "fp8": torch.uint8}

Empty = Callable[[int], torch.Tensor]  # gives so many bytes


class Geometry(NamedTuple):
    """Llama's 8 heads of 128, with K and V in one row, or DeepSeek's latents of 576."""

    dtype: str
    tp: int
    mla: bool = False
    layers: int = 32
    layout: str = ""  # what the engine is set to, if anything

    @property
    def name(self) -> str:
        return ", ".join(filter(None, ["MLA" * self.mla, self.dtype, f"TP{self.tp}", self.layout]))

    @property
    def pages_per_key(self) -> int:
        return block_tokens_for([PAGE_TOKENS]) // PAGE_TOKENS

    @property
    def key_bytes(self) -> int:
        """One rank's part of a block."""
        one = self.pages(0, 1, lambda size: torch.empty(size, dtype=torch.uint8))
        return one.space.bytes_of(one.layout.region)

    def pages(self, rank: int, count: int, empty: Empty) -> Pages:
        """One rank's `count` pages in each layer."""
        heads, row = (1, 576) if self.mla else (8, 2 * 128)
        sizes = {"L": self.layers, "B": count, "H": max(heads // self.tp, 1)}
        sizes |= {"N": PAGE_TOKENS, "C": row}
        layout = self.layout or best_layout(self.mla, False) or _VLLM_LAYOUT
        shape, dtype = torch.Size(sizes[axis] for axis in layout), _DTYPES[self.dtype]
        memory = empty(shape.numel() * dtype.itemsize).view(dtype).view(shape)
        layers = memory.permute([*map(layout.index, "LBHNC")])
        rows = [read_rows(layer, is_pair=not self.mla) for layer in layers]
        model = kvd.Model(
            f"vllm-{self.dtype}",
            block_tokens=block_tokens_for([PAGE_TOKENS]),
            layers=self.layers,
            kv_heads=heads,
            head_dim=rows[0].head_dim,
            planes=rows[0].planes,
            dtype=dtype,
        )
        shard = kvd.Shard(tp=(rank, self.tp))
        return Pages(model, None, shard, rows[0].layout, [layer.tensor for layer in rows])


DEFAULTS = [
    *(Geometry(dtype, tp) for dtype in _DTYPES for tp in (1, 2, 4, 8)),
    *(Geometry(dtype, 8, mla=True) for dtype in _DTYPES),
]
