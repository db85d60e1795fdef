"""Remembers which blocks the tiers have evicted. Only the count of misses by cause rests on it."""

import asyncio
from contextlib import suppress
from typing import Any

import numpy as np

from kvd.daemon.tiers import Tiers
from kvd.geometry.model import Space
from kvd.store import EventKind, EventsLost
from kvd.system.prefault import Prefault

_PLACES = 1 << 20  # of four bytes; a later block takes an earlier one's place
_READ_AFTER = 0.05  # seconds, so that one read serves many puts


class Evicted:
    """A table of hashes. It listens only from `start` on, since events cost puts a little."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._hashes = tiers["pool"].retained.hashes
        self._marks = np.zeros(_PLACES, np.int32)
        self._is_empty = True
        self._listeners: list[Any] = []
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if not self._listeners:
            Prefault(1, [self._marks]).reach(0)
            self._listeners = [tier.listen(self._wake) for tier in self._tiers.values()]

    def catch_up(self) -> None:
        """Read the latest events, for about a millisecond at most."""
        for listener in self._listeners:
            if listener.unread:
                with suppress(EventsLost):
                    for batch in listener.read():
                        self._note(batch)
            if listener.unread:
                self._wake(0)

    def has(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """For each key, whether a tier has evicted its block. Another may still have it."""
        if self._is_empty:
            return np.zeros(len(keys), np.bool_)
        places, marks = self._places(space, keys)
        return self._marks[places] == marks

    def _note(self, batch: Any) -> None:
        if len(gone := np.flatnonzero(batch.kinds != int(EventKind.STORED))):
            places, marks = self._places(batch.space, batch.keys[gone])
            self._marks[places] = marks * (batch.kinds[gone] == int(EventKind.EVICTED))
            self._is_empty = False

    def _places(self, space: Space, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hashes = self._hashes(space, keys)
        return hashes & _PLACES - 1, hashes >> 32 | 1

    def _wake(self, delay: float = _READ_AFTER) -> None:
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(delay, self._on_time)

    def _on_time(self) -> None:
        self._timer = None
        self.catch_up()
