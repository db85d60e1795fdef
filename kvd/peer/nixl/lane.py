"""One NIXL agent on a thread of its own, as the event loop sees it."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvd.errors import PullFailed
from kvd.peer.nixl.blocking_agent import BlockingAgent, RemoteAgent, Transfer

T = TypeVar("T")

_CREATING = threading.Lock()  # agents are configured through the environment
_WIND_DOWN_PAUSE = 0.02
_CHECK_PATH = "check that both nodes are up, and that the source reaches the reader's data ports"


class Lane:
    """Runs a `BlockingAgent`'s calls, with deadlines, and turns their errors into PullFailed."""

    def __init__(self, create: Callable[[], BlockingAgent]) -> None:
        self._thread = ThreadPoolExecutor(1, "nixl")
        self._agent = self._thread.submit(_new_agent, create)
        self._calls = 0  # running or queued

    @property
    def is_useless(self) -> bool:
        """Whether it failed to start, or can take no more peers."""
        return self._agent.done() and bool(self._agent.exception() or self._agent.result().is_spent)

    async def metadata(self) -> bytes:
        """What a source needs to reach this lane. It waits until the pool is registered."""
        if self._agent.done() and not self._agent.exception():
            return self._agent.result().metadata
        return await self._call(lambda agent: agent.metadata, None)

    async def connect(self, metadata: bytes, timeout: float) -> RemoteAgent:
        await self.metadata()
        return await self._call(lambda agent: agent.connect(metadata), timeout)

    async def greet(self, metadata: bytes, greeting: str, timeout: float) -> None:
        await self._call(lambda agent: agent.greet(metadata, greeting), timeout)

    async def await_greeting(self, greeting: str, timeout: float) -> None:
        """Wait until the greeting has come through NIXL."""
        deadline = time.monotonic() + timeout
        while not await self._call(lambda agent: agent.was_greeted(greeting), timeout):
            if time.monotonic() > deadline:
                raise PullFailed(f"NIXL made no connection in {timeout:g} s; {_CHECK_PATH}")

    async def await_landing(self, receipt: str, size: int, timeout: float) -> None:
        """Wait until NIXL has told of `size` bytes under this receipt."""
        deadline = time.monotonic() + timeout
        while not await self._call(lambda agent: agent.has_landed(receipt, size), timeout):
            if time.monotonic() > deadline:
                raise PullFailed(f"the bytes did not land in {timeout:g} s; {_CHECK_PATH}")

    async def send(self, transfer: Transfer, timeout: float) -> None:
        """Write batches until none is left, and those that this lane took have landed."""
        remote, started = transfer.remote, time.monotonic()

        def advance(agent: BlockingAgent) -> bool:
            return agent.advance(transfer, lambda: self._calls == 1)

        remote.transfers += 1
        try:
            while not await self._call(advance, timeout):
                # Transfers to one reader queue behind each other, so any one's progress counts.
                if time.monotonic() - max(remote.reached_at, started) > timeout:
                    raise PullFailed(f"NIXL moved nothing for {timeout:g} s; {_CHECK_PATH}")
        finally:
            remote.transfers -= 1

    async def wind_down(self, transfer: Transfer, timeout: float) -> None:
        """Wait until NIXL reads nothing more for a transfer that was given up."""
        started = time.monotonic()
        while not await self._call(lambda agent: agent.wind_down(transfer), timeout):
            if time.monotonic() - max(transfer.remote.reached_at, started) > timeout:
                raise PullFailed("NIXL does not end a transfer")
            await asyncio.sleep(_WIND_DOWN_PAUSE)

    def destroy(self) -> "asyncio.Future[None]":
        """Destroy the agent, after every earlier call, even one whose caller has given up."""

        def destroy() -> None:
            if not self._agent.exception():
                self._agent.result().destroy()

        job = self._thread.submit(destroy)
        self._thread.shutdown(wait=False)
        return asyncio.wrap_future(job)

    async def _call(self, step: Callable[[BlockingAgent], T], timeout: float | None) -> T:
        job = asyncio.wrap_future(self._thread.submit(lambda: step(self._agent.result())))
        self._calls += 1
        try:
            return await asyncio.wait_for(job, timeout)
        except (ImportError, OSError, asyncio.TimeoutError) as error:
            raise PullFailed(str(error) or f"NIXL hangs; {_CHECK_PATH}") from None
        except Exception as error:
            raise PullFailed(f"NIXL failed with {error}; {_CHECK_PATH}") from None
        finally:
            self._calls -= 1


def _new_agent(create: Callable[[], BlockingAgent]) -> BlockingAgent:
    with _CREATING:
        return create()
