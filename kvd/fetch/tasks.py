"""Runs jobs side by side, and lets none outlive its caller."""

import asyncio
from collections.abc import Coroutine
from typing import Any

_Job = Coroutine[Any, Any, Any]


async def first_to_end(*jobs: _Job) -> None:
    """Run the jobs until one returns or fails. The others have stopped when this does."""
    for task in await _run(jobs, asyncio.FIRST_COMPLETED):
        if not task.cancelled():
            task.result()


async def all_or_none(*jobs: _Job) -> None:
    """Run the jobs until all return or one fails. The others have stopped when this does."""
    for task in await _run(jobs, asyncio.FIRST_EXCEPTION):
        task.result()


async def _run(jobs: tuple[_Job, ...], until: str) -> list["asyncio.Task[Any]"]:
    """Returns those that ended by themselves."""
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
