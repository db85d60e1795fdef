"""Wakes those who wait for certain blocks, so that a put costs nothing for the other waiters."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from kvd.store.events import EventsLost, EventStream, Listener

_MANY_ROWS = 4096  # too many to list one by one in a turn of the event loop


class RowWatch:
    """One listener for all waiters. It listens only while there are some."""

    def __init__(self, stream: EventStream) -> None:
        self._stream = stream
        self._waiters: dict[int, list[asyncio.Event]] = {}
        self._long_waiters: dict[asyncio.Event, np.ndarray] = {}  # with their rows, in order
        self._listener: Listener | None = None

    @contextmanager
    def watching(self, rows: np.ndarray, changed: asyncio.Event) -> Iterator[None]:
        """Set `changed` after each event of these rows, and when events were lost."""
        self._listener = self._listener or self._stream.listen(self._read_soon)
        listed = set(rows.tolist()) if len(rows) <= _MANY_ROWS else set()
        if len(rows) > _MANY_ROWS:
            self._long_waiters[changed] = np.sort(rows.astype(np.uint32))
        for row in listed:
            self._waiters.setdefault(row, []).append(changed)
        try:
            yield
        finally:
            self._long_waiters.pop(changed, None)
            for row in listed:
                self._waiters[row].remove(changed)
                if not self._waiters[row]:
                    del self._waiters[row]
            if self._listener and not (self._waiters or self._long_waiters):
                self._listener.close()
                self._listener = None

    def _read_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._read)

    def _read(self) -> None:
        if not (listener := self._listener):
            return
        try:
            rows = {row for batch in listener.read() for row in batch.rows.tolist()}
        except EventsLost:
            rows = set(self._waiters)
            for changed in self._long_waiters:
                changed.set()
        for changed, own in self._long_waiters.items():
            if not changed.is_set():
                told = np.fromiter(rows, np.uint32)
                if (own.take(own.searchsorted(told), mode="clip") == told).any():
                    changed.set()
        for row in rows & self._waiters.keys():
            for changed in self._waiters[row]:
                changed.set()
        if listener.unread:
            self._read_soon()
