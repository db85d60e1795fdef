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
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
from cachetools import TTLCache

from kvd.errors import PullFailed
from kvd.fetch.tasks import all_or_none
from kvd.peer import metrics
from kvd.peer.addresses import Host, interface_towards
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
        """Whether new transfers may take it. One that failed to start is retired here."""
        if any(lane.failed_to_start for lane in self._lanes):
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

    async def write(
        self,
        metadata: Sequence[bytes],
        batches: Iterator[np.ndarray],
        confirm: Callable[[str], Awaitable[None]],
        hold: Callable[[], ExitStack],
        timeout: float,
    ) -> None:
        """Write to another agent's lanes. `confirm` returns once each has had a greeting.

        After a failure NIXL may go on reading. What `hold` then returns is closed once it cannot.
        """
        transfers: list[tuple[Lane, Transfer]] = []
        try:
            shared = Batches(batches)
            remotes = await self._connect(metadata, confirm, timeout)
            transfers = [(lane, Transfer(remote, shared)) for lane, remote in remotes]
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
        self, metadata: Sequence[bytes], confirm: Callable[[str], Awaitable[None]], timeout: float
    ) -> list[tuple[Lane, RemoteAgent]]:
        """Pair the lanes with the reader's, and greet those that have not been reached lately.

        A new agent may get an old one's port, and would take the writes that were meant for it.
        """
        pairs = list(zip(itertools.cycle(self._lanes), metadata))
        remotes = [(lane, await lane.connect(theirs, timeout)) for lane, theirs in pairs]
        if any(time.monotonic() - remote.reached_at > _GREET_AFTER for _, remote in remotes):
            greeting = secrets.token_hex(16)
            for lane, theirs in pairs:
                await lane.greet(theirs, greeting, timeout)
            await confirm(greeting)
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
    """The current agents: one for each interface that leads to a peer."""

    def __init__(self, ucx: Ucx, pool: Pool) -> None:
        self._ucx = ucx
        self._pool = pool
        self._current: dict[str, Agent] = {}
        self._routes: TTLCache[Host, str] = TTLCache(4096, 10)

    def towards(self, peer: Host) -> Agent:
        """The agent that reaches a peer. Put it `in_use` before the next await."""
        try:
            interface = self._routes.get(peer) or interface_towards(peer)
        except OSError as error:
            raise PullFailed(f"there is no route to {peer} ({error}); check the network") from None
        self._routes.setdefault(peer, interface)
        return self.on(interface)

    def on(self, interface: str) -> Agent:
        """The agent on an interface. A new one is made on its own threads, and nothing waits."""
        agent = self._current.get(interface)
        if not agent or not agent.usable:
            agent = self._current[interface] = self._agent_on(interface)
        return agent

    async def stop(self, timeout: float) -> None:
        for agent in self._current.values():
            agent.retire()
        if self._current:
            await asyncio.wait([a.destroyed for a in self._current.values()], timeout=timeout)

    def _agent_on(self, interface: str) -> Agent:
        pool = self._pool.address, self._pool.capacity
        # RDMA takes short runs as they are, and each lane would register the pool again.
        rdma = self._ucx.rdma_devices(interface)
        is_tcp = not rdma
        log.log(
            logging.DEBUG if interface in self._current else logging.INFO,
            "NIXL uses %s on %s",
            "TCP" if is_tcp else "RDMA",
            ", ".join(rdma) or interface,
        )

        def create() -> BlockingAgent:
            return BlockingAgent(
                self._ucx.new_agent(interface, *pool, rdma), Gatherer(*pool) if is_tcp else None
            )

        return Agent([Lane(create) for _ in range(_TCP_LANES if is_tcp else 1)])
