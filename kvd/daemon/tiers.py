"""What watching and retention need of a place that keeps blocks: the pool, or the disk."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from kvd.geometry.model import Space
from kvd.store import RetainedKeys, Shares


class Tier(Protocol):
    """`kvd.store.Store` says what each of these means."""

    retained: RetainedKeys
    shares: Shares

    @property
    def capacity(self) -> int: ...

    @property
    def max_rows(self) -> int: ...

    @property
    def used_rows(self) -> int: ...

    def listen(self, wake: Callable[[], None]) -> Any: ...

    def blocks_in(self, rows: np.ndarray) -> list[Any]: ...

    def has_whole(self, space: Space, keys: np.ndarray) -> np.ndarray: ...

    def mark_retained(self, space: Space, keys: np.ndarray) -> None: ...


Tiers = Mapping[str, Tier]  # by name: "pool", and perhaps "disk"
