"""Waiting for conditions, deadlines and background tasks."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from kvd.fetch.tasks import stop_all

log = logging.getLogger(__name__)
T = TypeVar("T")


class Signal:
    """Wakes all who wait, each time that it is set."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._event.wait()


class Tasks:
    """Work that runs until it ends, or until `stop`."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._reap)

    async def stop(self) -> None:
        await stop_all(list(self._running))

    def _reap(self, task: "asyncio.Task[None]") -> None:
        self._running.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a part of the disk has stopped; restart, and report this", exc_info=error)


async def within(seconds: float, work: Coroutine[Any, Any, T]) -> T | None:
    """The result, or None if it is late. Before Python 3.12, `wait_for` can lose a cancel."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task], timeout=seconds)
        return task.result() if task.done() else None
    finally:
        task.cancel()
