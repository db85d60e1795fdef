"""Bounds the memory that calls take together, by making them wait their turn."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager


class Budget:
    """A limit on the bytes of the calls under way.

    Calls start in order, each once those under way have less than `limit` bytes. A call counts
    for at most `timeout` seconds, and that is halved for each that has just run out of it. So
    however many calls a stopped client has, they delay the others by twice `timeout` at most.
    """

    def __init__(self, limit: int, timeout: float) -> None:
        self._limit = limit
        self._timeout = self._turn = timeout
        self._taken = 0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def take(self, size: int) -> AsyncIterator[Callable[[int], None]]:
        """Wait for the call's turn, and give a function that lowers its size."""

        def lower(to: int) -> None:
            nonlocal size
            less = max(size - to, 0)
            size, self._taken = size - less, self._taken - less
            self._freed.set()

        def pass_over() -> None:
            self._turn /= 2
            lower(0)

        async with self._queue:
            while self._taken >= self._limit:
                self._freed.clear()
                await self._freed.wait()
            self._taken += size
        timer = asyncio.get_running_loop().call_later(self._turn, pass_over)
        try:
            yield lower
        finally:
            timer.cancel()
            self._turn = self._timeout
            lower(0)
