"""The node's NIXL agent, and its replacement after a failure.

Nothing but destroying an agent ends a transfer for sure: bytes still land after a handle is
released, a peer removed or a time-out reported. So a failed pull retires the reader's agent. New
transfers take a new one, the old one's healthy transfers finish, and only then is the failed one's
memory free. A source's agent serves all its readers, so it stays unless it goes on reading.
"""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Protocol

import numpy as np
from cachetools import TTLCache

from kvd.errors import PullFailed
from kvd.fetch.tasks import all_or_none
from kvd.peer import metrics
from kvd.peer.addresses import Host, interface_towards
from kvd.peer.nixl import libfabric
from kvd.peer.nixl.blocking_agent import Batches, BlockingAgent, RemoteAgent, Transfer
from kvd.peer.nixl.gather import Gatherer
from kvd.peer.nixl.lane import Lane
from kvd.peer.nixl.ucx import Ucx
from kvd.store import Pool

log = logging.getLogger(__name__)

_GREET_AFTER = 2.0  # seconds; less than UCX takes to give up on a dropped link
# A NIXL agent has one connection to a peer, and one thread that receives. On two cores, two agents
# moved 1.4 times as much over TCP as one, and four no more than two.
_TCP_LANES = 2
_WIND_DOWN_SECONDS = 4.0  # in which UCX gives up on a reader that takes nothing
_RETIRE_AFTER = 60.0  # seconds without a good write, after which a failure may be the agent's own


class Reader(Protocol):
    """The other end of a write, as the peer protocol reaches it."""

    async def introduce(self, metadata: bytes) -> None:
        """Return once it has loaded this agent's metadata."""

    async def confirm(self, greeting: str) -> None:
        """Return once the greeting has reached each of its lanes."""


class Agent:
    """The lanes on one interface, which live and die together.

    `destroyed` ends once the agent is retired, unused and gone.
    """

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lanes = lanes
        self._users = 0
        self._retired = False
        self._worked = time.monotonic()
        self._winding_down: set[asyncio.Task[None]] = set()
        self.destroyed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def usable(self) -> bool:
        """Whether new transfers may take it. One with a useless lane is retired here."""
        if any(lane.is_useless for lane in self._lanes):
            self.retire()
        return not self._retired

    @contextmanager
    def in_use(self) -> Iterator["Agent"]:
        """Keep the agent from being destroyed."""
        self._users += 1
        try:
            yield self
        finally:
            self._users -= 1
            self._destroy_if_done()

    def retire(self) -> None:
        """Give it no new transfers, and destroy it once it is unused."""
        if not self._retired:
            self._retired = True
            metrics.AGENTS_RETIRED.inc()
            self._destroy_if_done()

    async def metadata(self) -> list[bytes]:
        return [await lane.metadata() for lane in self._lanes]

    async def await_greeting(self, greeting: str, timeout: float) -> None:
        for lane in self._lanes:
            await lane.await_greeting(greeting, timeout)

    async def meet(self, metadata: bytes, timeout: float) -> None:
        """Load a source's metadata, without which LIBFABRIC lets it send nothing."""
        await self._lanes[0].connect(metadata, timeout)

    async def await_landing(self, receipt: str, size: int, timeout: float) -> None:
        await self._lanes[0].await_landing(receipt, size, timeout)

    async def write(
        self,
        metadata: Sequence[bytes],
        batches: Iterator[np.ndarray],
        reader: Reader,
        receipt: str,
        hold: Callable[[], ExitStack],
        timeout: float,
    ) -> None:
        """Write to another agent's lanes. LIBFABRIC's need a `receipt`.

        After a failure NIXL may go on reading. What `hold` then returns is closed once it cannot.
        """
        transfers: list[tuple[Lane, Transfer]] = []
        try:
            shared = Batches(batches)
            remotes = await self._connect(metadata, reader, bool(receipt), timeout)
            transfers = [(lane, Transfer(remote, shared, receipt)) for lane, remote in remotes]
            await all_or_none(*(lane.send(transfer, timeout) for lane, transfer in transfers))
            self._worked = time.monotonic()
        except BaseException:
            if transfers:
                task = asyncio.create_task(self._wind_down(transfers, hold()))
                self._winding_down.add(task)
                task.add_done_callback(self._winding_down.discard)
            if time.monotonic() - self._worked > _RETIRE_AFTER:
                self.retire()
            raise

    async def _connect(
        self, metadata: Sequence[bytes], reader: Reader, introduces: bool, timeout: float
    ) -> list[tuple[Lane, RemoteAgent]]:
        """Pair the lanes with the reader's, and greet those that have not been reached lately.

        A new agent may get an old one's port, and would take the writes that were meant for it.
        """
        pairs = list(zip(itertools.cycle(self._lanes), metadata))
        remotes = [(lane, await lane.connect(theirs, timeout)) for lane, theirs in pairs]
        if any(time.monotonic() - remote.reached_at > _GREET_AFTER for _, remote in remotes):
            if introduces:
                await reader.introduce(await self._lanes[0].metadata())
            greeting = secrets.token_hex(16)
            for lane, theirs in pairs:
                await lane.greet(theirs, greeting, timeout)
            await reader.confirm(greeting)
            for _, remote in remotes:
                remote.reached_at = time.monotonic()
        return remotes

    async def _wind_down(self, transfers: list[tuple[Lane, Transfer]], held: ExitStack) -> None:
        """Close `held` once NIXL reads nothing more for these transfers."""
        try:
            await all_or_none(*(lane.wind_down(t, _WIND_DOWN_SECONDS) for lane, t in transfers))
        except (PullFailed, RuntimeError):  # the second if the lanes are being destroyed already
            self.retire()
            await asyncio.shield(self.destroyed)
        held.close()

    def _destroy_if_done(self) -> None:
        if self._retired and not self._users:
            jobs = asyncio.gather(*(lane.destroy() for lane in self._lanes), return_exceptions=True)
            jobs.add_done_callback(lambda _: self.destroyed.set_result(None))


class Agents:
    """The current agents: one for each back end, and each interface that leads to a peer."""

    def __init__(self, ucx: Ucx, pool: Pool) -> None:
        self._ucx = ucx
        self._pool = pool
        self._current: dict[tuple[str, bool], Agent] = {}
        self._rdma_devices = cache(ucx.rdma_devices)
        self._routes: TTLCache[Host, str] = TTLCache(4096, 10)

    def towards(self, peer: Host, is_libfabric: bool = False) -> Agent:
        """The agent that reaches a peer. Put it `in_use` before the next await."""
        return self.on(self._interface_towards(peer), is_libfabric)

    def on(self, interface: str, is_libfabric: bool = False) -> Agent:
        """The agent on an interface. A new one is made on its own threads, and nothing waits."""
        agent = self._current.get(key := (interface, is_libfabric))
        if not agent or not agent.usable:
            make = self._libfabric_on if is_libfabric else self._ucx_on
            agent = self._current[key] = make(interface, logging.DEBUG if agent else logging.INFO)
        return agent

    def has_rdma(self, peer: Host) -> bool:
        """Whether this node has more than TCP on its way to a peer."""
        return bool(self._rdma_devices(self._interface_towards(peer)))

    async def stop(self, timeout: float) -> None:
        for agent in self._current.values():
            agent.retire()
        if self._current:
            await asyncio.wait([a.destroyed for a in self._current.values()], timeout=timeout)

    def _interface_towards(self, peer: Host) -> str:
        try:
            interface = self._routes.get(peer) or interface_towards(peer)
        except OSError as error:
            raise PullFailed(f"there is no route to {peer} ({error}); check the network") from None
        return self._routes.setdefault(peer, interface)

    def _libfabric_on(self, interface: str, level: int) -> Agent:
        pool = self._pool.address, self._pool.capacity
        log.log(level, "NIXL uses LIBFABRIC, on %s", "EFA" if self._ucx.has_efa() else "no EFA")
        return Agent(
            [Lane(lambda: BlockingAgent(libfabric.new_agent(interface, *pool), None, True))]
        )

    def _ucx_on(self, interface: str, level: int) -> Agent:
        pool = self._pool.address, self._pool.capacity
        # RDMA takes short runs as they are, and each lane would register the pool again.
        rdma = self._ucx.rdma_devices(interface)
        is_tcp = not rdma
        log.log(
            level,
            "NIXL uses %s on %s",
            "TCP" if is_tcp else "RDMA",
            ", ".join(rdma) or interface,
        )

        def create() -> BlockingAgent:
            return BlockingAgent(
                self._ucx.new_agent(interface, *pool, rdma), Gatherer(*pool) if is_tcp else None
            )

        return Agent([Lane(create) for _ in range(_TCP_LANES if is_tcp else 1)])
