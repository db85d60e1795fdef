"""The stream of the disk's events. Listeners read it as they read the store's."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.piece import Shape
from kvd.store import EventsLost

_MOST_UNREAD, _READ_EVENTS = 1 << 17, 1 << 13
_BATCH_COST = 8  # in events


class Batch(NamedTuple):
    """Events of blocks of one shape."""

    space: Space
    shape: Shape
    kinds: np.ndarray
    keys: np.ndarray
    rows: np.ndarray
    whole: Callable[[], np.ndarray]  # for each, whether its row has all of that block now


class Listener:
    """One reader's unread events. One that falls too far behind loses them, and is told so."""

    def __init__(self, listeners: "list[Listener]", wake: Callable[[], None]) -> None:
        self._listeners, self._wake = listeners, wake
        self._batches: deque[Batch] = deque()
        self._events = 0
        self._lost = False
        listeners.append(self)

    @property
    def unread(self) -> int:
        return self._events + self._lost

    def read(self) -> list[Batch]:
        """The next events. Read again while some are `unread`. Raises EventsLost."""
        if self._lost:
            self._lost = False
            raise EventsLost("events were skipped; scan the disk")
        batches, enough = [], self._events - _READ_EVENTS
        while self._batches and self._events > enough:
            batches.append(self._batches.popleft())
            self._events -= len(batches[-1].rows)
        return batches

    def close(self) -> None:
        if self in self._listeners:
            self._listeners.remove(self)

    def tell(self, batches: list[Batch]) -> None:
        self._batches += batches
        self._events += sum(len(batch.rows) for batch in batches)
        if self._lost or self._events + _BATCH_COST * len(self._batches) > _MOST_UNREAD:
            self._batches.clear()
            self._events, self._lost = 0, True
        self._wake()
