"""Lets a short get end before a long put keeps more of its books.

Linux often wakes the get's copy thread on the event loop's core, where it would wait for them all.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from kvd.system import turns

_MOST_SECONDS = 0.002  # for each step of the books, so that gets cannot starve a put


class ShortGets:
    def __init__(self) -> None:
        self._ends: set[asyncio.Future[None]] = set()

    @contextmanager
    def copying(self, size: int) -> Iterator[None]:
        """A get copies so many bytes within this."""
        end: asyncio.Future[None] = asyncio.Future()
        if size <= turns.SHORT_GET_BYTES:
            self._ends.add(end)
        try:
            yield
        finally:
            self._ends.discard(end)
            end.set_result(None)

    async def stand_back(self) -> None:
        """`turns.stand_back`, and wait for the short gets that are copying then."""
        await turns.stand_back()
        if self._ends:
            await asyncio.wait(self._ends, timeout=_MOST_SECONDS)
