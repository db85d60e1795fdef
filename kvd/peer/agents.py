"""The node's NIXL agent, and its replacement after a failure.

Nothing but destroying an agent ends a transfer for sure: bytes still land after a handle is
released, a peer removed or a time-out reported. So a failure retires the agent. New transfers take
a new one, the old one's healthy transfers finish, and only then is the failed one's memory free.
"""

import asyncio
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
from cachetools import TTLCache

from kvd.errors import PullFailed
from kvd.peer import metrics
from kvd.peer.addresses import Host, interface_towards
from kvd.peer.engine import Engine, Transfer
from kvd.peer.gather import Gatherer
from kvd.peer.ucx import Ucx, rdma_devices
from kvd.store.pool import Pool

T = TypeVar("T")

_PROOF_LASTS = 2.0  # seconds; less than UCX takes to give up on a dropped link
_CREATING = threading.Lock()  # agents are configured through the environment
_CHECK_PATH = "check that both nodes are up, and that the source reaches the reader's data ports"


class Agent:
    """`destroyed` ends once it is retired, unused and gone."""

    def __init__(self, create: Callable[[], Engine]) -> None:
        self._thread = ThreadPoolExecutor(1, "nixl")
        self._engine = self._thread.submit(_new_engine, create)
        self._users = 0
        self._retired = False
        self.destroyed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def usable(self) -> bool:
        if self._engine.done() and self._engine.exception():
            self.retire()
        return not self._retired

    @contextmanager
    def in_use(self) -> Iterator["Agent"]:
        self._users += 1
        try:
            yield self
        finally:
            self._users -= 1
            self._destroy_if_done()

    def retire(self) -> None:
        if not self._retired:
            self._retired = True
            metrics.AGENTS_RETIRED.inc()
            self._destroy_if_done()

    async def metadata(self) -> bytes:
        """Waits until the agent is made, which takes as long as registering the pool does."""
        if self._engine.done() and not self._engine.exception():
            return self._engine.result().metadata
        return await self._call(lambda engine: engine.metadata, None)

    async def await_greeting(self, words: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not await self._call(lambda engine: engine.was_greeted(words), timeout):
            if time.monotonic() > deadline:
                raise PullFailed(f"NIXL made no connection in {timeout:g} s; {_CHECK_PATH}")

    async def write(
        self,
        metadata: bytes,
        batches: Iterator[np.ndarray],
        confirm: Callable[[str], Awaitable[None]],
        timeout: float,
    ) -> None:
        """Write to another agent. `confirm` returns once that agent has had a greeting."""
        await self.metadata()
        link = await self._call(lambda engine: engine.link(metadata), timeout)
        if time.monotonic() - link.proven > _PROOF_LASTS:
            words = secrets.token_hex(16)
            await self._call(lambda engine: engine.greet(metadata, words), timeout)
            await confirm(words)
            link.proven = time.monotonic()
        transfer, started = Transfer(link, batches), time.monotonic()
        link.transfers += 1
        try:
            while not await self._call(lambda engine: engine.advance(transfer), timeout):
                # Transfers to one reader queue behind each other, so any one's progress counts.
                if time.monotonic() - max(link.proven, started) > timeout:
                    raise PullFailed(f"NIXL moved nothing for {timeout:g} s; {_CHECK_PATH}")
        finally:
            link.transfers -= 1

    async def _call(self, step: Callable[[Engine], T], timeout: float | None) -> T:
        job = asyncio.wrap_future(self._thread.submit(lambda: step(self._engine.result())))
        try:
            return await asyncio.wait_for(job, timeout)
        except (ImportError, OSError, asyncio.TimeoutError) as error:
            raise PullFailed(str(error) or f"NIXL hangs; {_CHECK_PATH}") from None
        except Exception as error:
            raise PullFailed(f"NIXL failed with {error}; {_CHECK_PATH}") from None

    def _destroy_if_done(self) -> None:
        def destroy() -> None:
            if not self._engine.exception():
                self._engine.result().destroy()

        if self._retired and not self._users:
            job = asyncio.wrap_future(self._thread.submit(destroy))
            job.add_done_callback(lambda _: self.destroyed.set_result(None))
            self._thread.shutdown(wait=False)


def _new_engine(create: Callable[[], Engine]) -> Engine:
    with _CREATING:
        return create()


class Agents:
    """An agent listens on one interface, so there is one for each that leads to a peer."""

    def __init__(self, ucx: Ucx, pool: Pool) -> None:
        self._ucx = ucx
        self._pool = pool
        self._current: dict[str, Agent] = {}
        self._routes: TTLCache[Host, str] = TTLCache(4096, 10)

    def towards(self, peer: Host) -> Agent:
        """Put it `in_use` before the next await."""
        try:
            interface = self._routes.get(peer) or interface_towards(peer)
        except OSError as error:
            raise PullFailed(f"there is no route to {peer} ({error}); check the network") from None
        self._routes.setdefault(peer, interface)
        agent = self._current.get(interface)
        if not agent or not agent.usable:
            agent = self._current[interface] = Agent(lambda: self._engine_on(interface))
        return agent

    async def stop(self, timeout: float) -> None:
        for agent in self._current.values():
            agent.retire()
        if self._current:
            await asyncio.wait([a.destroyed for a in self._current.values()], timeout=timeout)

    def _engine_on(self, interface: str) -> Engine:
        pool = self._pool.address, self._pool.capacity
        # RDMA takes short runs as they are, without a copy.
        gatherer = None if rdma_devices(interface) else Gatherer(*pool)
        return Engine(self._ucx.new_agent(interface, *pool), gatherer)
