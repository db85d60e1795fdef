"""One pull's stream of messages, on which each side shows that it is alive."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn

import grpc

from kvd.errors import PullFailed


class Silence(PullFailed):
    """The other node kept this one waiting."""


class Line:
    """A paused process keeps its connections open, so only its silence gives it away."""

    def __init__(self, stream: Any, timeout: float) -> None:
        self._stream = stream
        self._sending = asyncio.Lock()
        self.timeout = timeout

    async def send(self, message: Any) -> None:
        # `receive` reports a broken stream, with its cause.
        with suppress(Exception):
            async with self._sending:
                await self._stream.write(message)

    async def receive(self) -> Any:
        """The next message that is no heartbeat, or None at the stream's end."""
        while True:
            try:
                message = await asyncio.wait_for(self._stream.read(), self.timeout)
            except asyncio.TimeoutError:
                raise Silence(
                    f"the other node was silent for {self.timeout:g} s; check that it runs and "
                    "can be reached, and recompute the blocks"
                ) from None
            if message is grpc.aio.EOF:
                return None
            if message.WhichOneof("kind"):
                return message

    async def beat(self, heartbeat: Any) -> NoReturn:
        while True:
            await asyncio.sleep(self.timeout / 4)
            await self.send(heartbeat)


async def first_to_end(*jobs: Coroutine[Any, Any, Any]) -> None:
    """Run the jobs until one returns or fails. The others have stopped when this does."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop_all(tasks)
    for task in tasks:
        if task in done and not task.cancelled():
            task.result()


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
