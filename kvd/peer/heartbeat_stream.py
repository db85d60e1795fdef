"""One pull's stream of messages, on which each side shows that it is alive."""

import asyncio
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
                if self._stream:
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

    def hang_up(self) -> None:
        """The caller's end. A call keeps its connection open for as long as it is referred to."""
        self._stream.cancel()
        self._stream = None

    async def beat(self, heartbeat: Any) -> NoReturn:
        while True:
            await asyncio.sleep(self.timeout / 4)
            await self.send(heartbeat)
