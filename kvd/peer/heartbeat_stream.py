"""One pull's stream of messages, on which each side shows that it is alive."""

import asyncio
from contextlib import suppress
from typing import Any, NoReturn

import grpc

from kvd.fetch.source import TimedOut


class HeartbeatStream:
    """Either end of a gRPC stream, which fails if the other end is silent for `timeout`.

    A paused process keeps its connections open, so only its silence gives it away.
    """

    def __init__(self, stream: Any, timeout: float) -> None:
        self._stream = stream
        self._sending = asyncio.Lock()
        self.timeout = timeout

    async def send(self, message: Any) -> None:
        """Send a message. A broken stream is left for `receive` to report, with its cause."""
        # gRPC goes on with a write that is cancelled, and refuses the next until that has ended.
        await asyncio.shield(self._write(message))

    async def _write(self, message: Any) -> None:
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
                raise TimedOut(
                    f"the other node was silent for {self.timeout:g} s; check that it runs and "
                    "can be reached, and recompute the blocks"
                ) from None
            except grpc.aio.AioRpcError as error:
                # Before Python 3.12, `wait_for` leaves it in a reference cycle with the call.
                raise error.with_traceback(None) from None
            if message is grpc.aio.EOF:
                return None
            if message.WhichOneof("kind"):
                return message

    def hang_up(self) -> None:
        """Cancel the call, at the caller's end, and let go of it: it keeps its connection open."""
        self._stream.cancel()
        self._stream = None

    async def beat(self, heartbeat: Any) -> NoReturn:
        """Send heartbeats until this is cancelled."""
        while True:
            await asyncio.sleep(self.timeout / 4)
            await self.send(heartbeat)
