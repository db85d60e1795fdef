"""Threads for transfers that block, which a burst does not leave behind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kvd.system.threads import named_pool

T = TypeVar("T")

_THREADS = 256
_LIFE_SECONDS = 20.0


class Threads:
    """Runs jobs for the event loop, which must not cancel them.

    A pool keeps every thread that it has needed, even if a trickle of jobs follows. So after a
    while it is given up, at the first moment without a job.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._pool: ThreadPoolExecutor | None = None
        self._jobs = 0
        self._is_old = False

    def run(self, job: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        loop = asyncio.get_running_loop()
        if not self._pool:
            self._pool, self._is_old = named_pool(self._name, _THREADS), False
            loop.call_later(_LIFE_SECONDS, self._age)
        future = loop.run_in_executor(self._pool, job, *arguments)
        self._jobs += 1
        future.add_done_callback(self._count_off)
        return future

    def _age(self) -> None:
        self._is_old = True
        self._end_if_due()

    def _count_off(self, _: object) -> None:
        self._jobs -= 1
        self._end_if_due()

    def _end_if_due(self) -> None:
        if self._pool and self._is_old and not self._jobs:
            self._pool.shutdown(wait=False)
            self._pool = None
