"""Workers with the pages of Llama-3.1-8B, scattered as a busy engine's are."""

import os
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch

import kvd

LLAMA = kvd.Model(
    "llama-3.1-8b", block_tokens=16, layers=32, kv_heads=8, head_dim=128, dtype=torch.bfloat16
)
BLOCK_BYTES = 2 << 20


def fresh_keys(count: int) -> list[bytes]:
    data = os.urandom(32 * count)
    return [data[start : start + 32] for start in range(0, len(data), 32)]


class Ranks:
    """Workers that put and get the same keys at once, each with `pages_per_key` of `pages`."""

    def __init__(self, caches: list[kvd.Cache], pages: list[int], pages_per_key: int = 1) -> None:
        self.caches, self.pages, self._pages_per_key = caches, pages, pages_per_key

    def put(self, keys: Sequence[bytes]) -> None:
        self._all(kvd.Cache.put, keys)

    def get(self, keys: Sequence[bytes]) -> None:
        self._all(kvd.Cache.get, keys)

    def _all(self, copy: Callable[..., "Future[None]"], keys: Sequence[bytes]) -> None:
        pages = self.pages[: len(keys) * self._pages_per_key]
        for future in [copy(cache, keys, pages) for cache in self.caches]:
            future.result()


class Engine(Ranks):
    """Every rank of a deployment, with room for `blocks` blocks."""

    def __init__(
        self, client: kvd.Client, blocks: int, layout: str = "KBNHD", tp: int = 1, dcp: int = 1
    ) -> None:
        sizes = {"K": 2, "B": blocks, "N": 16 // dcp, "H": 8 // tp, "D": 128}
        super().__init__([], random.Random(0).sample(range(blocks), blocks))
        self.tensors: list[list[torch.Tensor]] = []
        for rank in range(tp * dcp):
            shape = [sizes[letter] for letter in layout]
            tensors = [kvd.shared_empty(shape, dtype=torch.bfloat16).fill_(1) for _ in range(32)]
            shard = kvd.Shard(tp=(rank % tp, tp), dcp=(rank // tp, dcp))
            self.tensors.append(tensors)
            self.caches.append(client.attach(LLAMA, tensors, layout=layout, shard=shard))

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        for cache in self.caches:
            cache.close()
        self.tensors.clear()
