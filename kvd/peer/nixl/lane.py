"""One NIXL agent on a thread of its own, as the event loop sees it."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvd.errors import PullFailed
from kvd.peer.nixl.blocking_agent import Engine, Link, Transfer

T = TypeVar("T")

_CREATING = threading.Lock()  # agents are configured through the environment
_WIND_DOWN_PAUSE = 0.02
_CHECK_PATH = "check that both nodes are up, and that the source reaches the reader's data ports"


class Lane:
    def __init__(self, create: Callable[[], Engine]) -> None:
        self._thread = ThreadPoolExecutor(1, "nixl")
        self._engine = self._thread.submit(_new_engine, create)
        self._calls = 0  # running or queued

    @property
    def failed_to_start(self) -> bool:
        return self._engine.done() and self._engine.exception() is not None

    async def metadata(self) -> bytes:
        """Waits until the agent is made, which takes as long as registering the pool does."""
        if self._engine.done() and not self._engine.exception():
            return self._engine.result().metadata
        return await self._call(lambda engine: engine.metadata, None)

    async def link(self, metadata: bytes, timeout: float) -> Link:
        await self.metadata()
        return await self._call(lambda engine: engine.link(metadata), timeout)

    async def greet(self, metadata: bytes, words: str, timeout: float) -> None:
        await self._call(lambda engine: engine.greet(metadata, words), timeout)

    async def await_greeting(self, words: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not await self._call(lambda engine: engine.was_greeted(words), timeout):
            if time.monotonic() > deadline:
                raise PullFailed(f"NIXL made no connection in {timeout:g} s; {_CHECK_PATH}")

    async def send(self, transfer: Transfer, timeout: float) -> None:
        """Returns once no batch is left, and those that this lane took have landed."""
        link, started = transfer.link, time.monotonic()

        def advance(engine: Engine) -> bool:
            return engine.advance(transfer, lambda: self._calls == 1)

        link.transfers += 1
        try:
            while not await self._call(advance, timeout):
                # Transfers to one reader queue behind each other, so any one's progress counts.
                if time.monotonic() - max(link.proven, started) > timeout:
                    raise PullFailed(f"NIXL moved nothing for {timeout:g} s; {_CHECK_PATH}")
        finally:
            link.transfers -= 1

    async def wind_down(self, transfer: Transfer, timeout: float) -> None:
        """Returns once NIXL reads nothing more for a transfer that was given up."""
        started = time.monotonic()
        while not await self._call(lambda engine: engine.wind_down(transfer), timeout):
            if time.monotonic() - max(transfer.link.proven, started) > timeout:
                raise PullFailed("NIXL does not end a transfer")
            await asyncio.sleep(_WIND_DOWN_PAUSE)

    def destroy(self) -> "asyncio.Future[None]":
        """The future ends after every earlier call, even one whose caller has given up."""

        def destroy() -> None:
            if not self._engine.exception():
                self._engine.result().destroy()

        job = self._thread.submit(destroy)
        self._thread.shutdown(wait=False)
        return asyncio.wrap_future(job)

    async def _call(self, step: Callable[[Engine], T], timeout: float | None) -> T:
        job = asyncio.wrap_future(self._thread.submit(lambda: step(self._engine.result())))
        self._calls += 1
        try:
            return await asyncio.wait_for(job, timeout)
        except (ImportError, OSError, asyncio.TimeoutError) as error:
            raise PullFailed(str(error) or f"NIXL hangs; {_CHECK_PATH}") from None
        except Exception as error:
            raise PullFailed(f"NIXL failed with {error}; {_CHECK_PATH}") from None
        finally:
            self._calls -= 1


def _new_engine(create: Callable[[], Engine]) -> Engine:
    with _CREATING:
        return create()
