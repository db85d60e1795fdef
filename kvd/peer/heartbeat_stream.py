"""One pull's stream of messages, on which each side shows that it is alive."""

import asyncio
from contextlib import suppress
from typing import Any, NoReturn

import grpc

from kvd.fetch.source import TimedOut

_finishing: set[asyncio.Task[None]] = set()  # the event loop keeps no task alive


class HeartbeatStream:
    """Either end of a gRPC stream, which fails if the other end is silent for `timeout`.

    A paused process keeps its connections open, so only its silence gives it away.
    """

    def __init__(self, stream: Any, timeout: float) -> None:
        self._stream = stream
        self._sending = asyncio.Lock()
        self._reading: asyncio.Future[Any] | None = None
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
            if not self._reading:  # a task of its own, since to cancel a read is to cancel the call
                self._reading = asyncio.ensure_future(self._stream.read())
                self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([self._reading], timeout=self.timeout)
            if not self._reading.done():
                raise TimedOut(
                    f"the other node was silent for {self.timeout:g} s; check that it runs and "
                    "can be reached, and recompute the blocks"
                )
            try:
                message = self._reading.result()
            except grpc.aio.AioRpcError as error:
                raise error.with_traceback(None) from None  # which would keep the call
            finally:
                self._reading = None
            if message is grpc.aio.EOF:
                return None
            if message.WhichOneof("kind"):
                return message

    def finish(self) -> None:
        """Have the other end close the call, in the background, and hang up if it does not.

        grpc.aio never frees some 100 bytes for each operation that is cancelled (as of 1.86).
        """
        task = asyncio.create_task(self._finish())
        _finishing.add(task)
        task.add_done_callback(_finishing.discard)

    async def _finish(self) -> None:
        try:
            with suppress(Exception):
                await asyncio.wait_for(self._drain(), self.timeout)
        finally:
            self.hang_up()

    async def _drain(self) -> None:
        async with self._sending:
            await self._stream.done_writing()
        while await self.receive():
            pass

    def hang_up(self) -> None:
        """Cancel the call, at the caller's end, and let go of it: it keeps its connection open."""
        self._stream.cancel()
        self._stream = self._reading = None

    async def beat(self, heartbeat: Any) -> NoReturn:
        """Send heartbeats until this is cancelled."""
        while True:
            await asyncio.sleep(self.timeout / 4)
            await self.send(heartbeat)
