"""A place where this node keeps blocks, as the directory's publisher sees it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import Shape
from kvd.store import Store


class Tier(Protocol):
    """Blocks in numbered rows. A block keeps its row for as long as it stays."""

    @property
    def max_rows(self) -> int: ...

    @property
    def used_rows(self) -> int:
        """Every block's row is below this. It never falls."""

    def listen(self, wake: Callable[[], None]) -> Any:
        """As the store's. Only the `rows` of its events are read."""

    def blocks_in(self, rows: np.ndarray) -> Iterable[Any]:
        """The blocks that these rows have now, in batches with the fields of `Alike`."""


class Alike(NamedTuple):
    """Blocks of one shape."""

    space: Space
    keys: np.ndarray
    rows: np.ndarray
    shape: Shape


class PoolTier:
    """The pool, as a `Tier`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.max_rows = store.max_rows
        self.listen = store.listen

    @property
    def used_rows(self) -> int:
        return self._store.used_rows

    def blocks_in(self, rows: np.ndarray) -> Iterator[Alike]:
        for batch in self._store.blocks_in(rows):
            for run in self._store.survey(batch.rows):
                alike = slice(run.start, run.stop)
                yield Alike(batch.space, batch.keys[alike], batch.rows[alike], run.shape)
