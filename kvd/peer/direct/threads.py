"""Threads for transfers that block, which a burst does not leave behind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_THREADS = 256
_IDLE_SECONDS = 20.0


class Threads:
    """Runs jobs for the event loop. After a while with no new one, the threads end with theirs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(_THREADS, name)
        self._timer: asyncio.TimerHandle | None = None

    def run(self, job: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        loop = asyncio.get_running_loop()
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(_IDLE_SECONDS, self._retire)
        return loop.run_in_executor(self._pool, job, *arguments)

    def _retire(self) -> None:
        self._pool.shutdown(wait=False)
        self._pool = ThreadPoolExecutor(_THREADS, self._name)
