"""Workers with the pages of Llama-3.1-8B, scattered as a busy engine's are."""

import os
import random
from collections.abc import Sequence

import torch

import kvd

LLAMA = kvd.Model(
    "llama-3.1-8b", block_tokens=16, layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16
)
BLOCK_BYTES = 2 << 20


def fresh_keys(count: int) -> list[bytes]:
    data = os.urandom(32 * count)
    return [data[start : start + 32] for start in range(0, len(data), 32)]


class Engine:
    """Every rank of a deployment, with room for `blocks` blocks."""

    def __init__(
        self, client: kvd.Client, blocks: int, layout: str = "KBNHD", tp: int = 1, dcp: int = 1
    ) -> None:
        sizes = {"K": 2, "B": blocks, "N": 16 // dcp, "H": 8 // tp, "D": 128}
        self.pages = random.Random(0).sample(range(blocks), blocks)
        self.tensors: list[list[torch.Tensor]] = []
        self.caches = []
        for rank in range(tp * dcp):
            shape = [sizes[letter] for letter in layout]
            tensors = [kvd.shared_empty(shape, dtype=torch.bfloat16).fill_(1) for _ in range(32)]
            shard = kvd.Shard(tp=(rank % tp, tp), dcp=(rank // tp, dcp))
            self.tensors.append(tensors)
            self.caches.append(client.attach(LLAMA, tensors, layout=layout, shard=shard))

    def put(self, keys: Sequence[bytes]) -> None:
        for future in [cache.put(keys, self.pages[: len(keys)]) for cache in self.caches]:
            future.result()

    def get(self, keys: Sequence[bytes]) -> None:
        for future in [cache.get(keys, self.pages[: len(keys)]) for cache in self.caches]:
            future.result()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        for cache in self.caches:
            cache.close()
        self.tensors.clear()
