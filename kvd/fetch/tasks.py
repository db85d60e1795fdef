"""Runs jobs side by side, and lets none outlive its caller."""

import asyncio
from collections.abc import Coroutine
from typing import Any

_Work = Coroutine[Any, Any, Any]


async def first_to_end(*jobs: _Work) -> None:
    """Run the jobs until one returns or fails. The others have stopped when this does."""
    _results([t for t in await _run(jobs, asyncio.FIRST_COMPLETED) if not t.cancelled()])


async def all_or_none(*jobs: _Work) -> list[Any]:
    """Run the jobs until all return or one fails. The others have stopped when this does."""
    return _results(await _run(jobs, asyncio.FIRST_EXCEPTION)) if jobs else []


def _results(ended: list["asyncio.Task[Any]"]) -> list[Any]:
    """The results of these tasks, or the first error. It empties the list.

    A task refers to its error, and the error to each frame that it has passed. A frame that kept
    the task would close a reference cycle, and all that the job had, such as a socket, would stay.
    """
    try:
        return [ended.pop(0).result() for _ in range(len(ended))]
    finally:
        ended.clear()


async def _run(jobs: tuple[_Work, ...], until: str) -> list["asyncio.Task[Any]"]:
    """Run the jobs `until`, stop the rest, and return those that ended by themselves."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        await stop_all(tasks)
    return [task for task in tasks if task in done]


async def stop_all(tasks: list["asyncio.Task[Any]"]) -> None:
    """Cancel tasks and see them end, even if this one is cancelled too: they use its pins."""
    cancelled = False
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        try:
            # Before Python 3.12, `wait_for` can swallow a cancellation, so it is repeated.
            await asyncio.wait(running, timeout=0.05)
        except asyncio.CancelledError:
            cancelled = True
    for task in tasks:
        if not task.cancelled():
            task.exception()
    if cancelled:
        raise asyncio.CancelledError
