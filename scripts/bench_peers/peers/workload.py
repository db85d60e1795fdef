"""What every store is asked to do, kvd included: the same bytes, pages, timing and check."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from scripts.bench_peers.peers.harness import timed

# Llama-3.1-8B in bfloat16.
LAYERS, TOKENS, HEADS, HEAD_DIM = 32, 16, 8, 128
PAGE_BYTES = TOKENS * HEADS * HEAD_DIM * 2  # of one layer's K or V
BLOCK_BYTES = LAYERS * 2 * PAGE_BYTES
BLOCKS = 256
SIZE = BLOCKS * BLOCK_BYTES


class Store(ABC):
    layers: Sequence[np.ndarray]  # each contiguous, with K or V first and the page second

    @abstractmethod
    def before_put(self) -> None:
        """Untimed: choose keys that the store has not seen, and make room."""

    @abstractmethod
    def put(self, pages: list[int]) -> None: ...

    def before_get(self) -> None:  # noqa: B027
        """Untimed: whatever a scheduler does ahead of the worker's get."""

    @abstractmethod
    def get(self, pages: list[int]) -> None: ...


def commands(store: Store) -> dict[str, Callable[[], object]]:
    written, read = (random.Random(seed).sample(range(BLOCKS), BLOCKS) for seed in (0, 1))
    layers = [layer.view(np.int16).reshape(2, BLOCKS, -1) for layer in store.layers]

    def fill() -> None:
        for number, layer in enumerate(layers):
            layer[:, written] = _contents(number)

    def put() -> float:
        store.before_put()
        return timed(lambda: store.put(written))

    def get() -> float:
        store.before_get()
        return timed(lambda: store.get(read))

    def check() -> bool:
        fill()
        put()
        for layer in layers:
            layer.fill(0)
        get()
        return all(np.array_equal(layer[:, read], _contents(n)) for n, layer in enumerate(layers))

    fill()
    return {"put": put, "get": get, "check": check}


def _contents(layer: int) -> np.ndarray:
    words = np.random.SFC64(layer).random_raw(SIZE // LAYERS // 8)
    return words.view(np.int16).reshape(2, BLOCKS, -1)
