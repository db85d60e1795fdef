"""Wakes those who wait for certain blocks, so that a put costs nothing for the other waiters."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from kvd.store.events import EventsLost, EventStream, Listener


class RowWatch:
    """One listener for all waiters. It listens only while there are some."""

    def __init__(self, stream: EventStream) -> None:
        self._stream = stream
        self._waiters: dict[int, list[asyncio.Event]] = {}
        self._listener: Listener | None = None

    @contextmanager
    def watching(self, rows: set[int], changed: asyncio.Event) -> Iterator[None]:
        """Set `changed` after each event of these rows, and when events were lost."""
        self._listener = self._listener or self._stream.listen(self._read_soon)
        for row in rows:
            self._waiters.setdefault(row, []).append(changed)
        try:
            yield
        finally:
            for row in rows:
                self._waiters[row].remove(changed)
                if not self._waiters[row]:
                    del self._waiters[row]
            if self._listener and not self._waiters:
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
        for row in rows & self._waiters.keys():
            for changed in self._waiters[row]:
                changed.set()
        if listener.unread:
            self._read_soon()
