"""Another node as a source: the reader's end of the peer protocol."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NoReturn

from kvd.errors import PullFailed
from kvd.fetch.inventory import Inventories
from kvd.fetch.source import Copy, Query, Source
from kvd.fetch.tasks import first_to_end
from kvd.geometry.model import Space, tenant_of
from kvd.peer import messages
from kvd.peer.addresses import Address
from kvd.peer.clearing.screen import Screen
from kvd.peer.heartbeat_stream import HeartbeatStream
from kvd.peer.nixl.agents import Agent, Agents
from kvd.peer.reader.dialer import Dialer
from kvd.protocol import wire
from kvd.v1 import peer_pb2 as pb
from kvd.v1.peer_pb2_grpc import PeerStub


class PeerSource(Source):
    """One call to a node's peer port. The node fills slots with NIXL writes to this node's agent.

    With a ticket it offers that lease's blocks, and with "" any that it has.
    """

    def __init__(
        self,
        dialer: Dialer,
        agents: Agents,
        screen: Screen,
        address: Address,
        ticket: str,
        timeout: float,
    ) -> None:
        self.name = str(address)
        self.address = address
        self.failed_in_transfer = False
        self._dialer = dialer
        self._agents = agents
        self._screen = screen
        self._ticket = ticket
        self._timeout = timeout
        self._spaces: list[Space] = []
        self._has_offered = False
        self._filling = False
        # The node's replies to `fill`, and then why the call has ended.
        self._replies: asyncio.Queue[pb.FromSource | str] = asyncio.Queue()
        self._retired: list[Agent] = []  # through which the node may still write

    async def offer(self, query: Query, report: Callable[[Inventories], None]) -> NoReturn:
        self._spaces = query.spaces
        try:
            await self._dialer.call(
                self.address,
                lambda stub: self._read(stub, query, report),
                lambda: not self._has_offered,
            )
            raise PullFailed("the connection closed; recompute the blocks")
        except PullFailed as error:
            self._replies.put_nowait(str(error))
            raise self._named(error) from None
        except Exception as error:
            self._replies.put_nowait(repr(error))
            raise

    async def fill(self, copies: Sequence[Copy]) -> Sequence[int]:
        with self._agents.towards(self.address.host).in_use() as agent:
            self._filling = True
            try:
                await self._request_write(agent, copies)
            except BaseException as error:
                agent.retire()
                self._retired.append(agent)
                if not isinstance(error, PullFailed):
                    raise
                self.failed_in_transfer = True
                raise self._named(error) from None
            finally:
                self._filling = False
        return ()

    async def fence(self) -> None:
        """Wait until the agents that failed fills used are destroyed. Nothing else stops writes."""
        for agent in self._retired:
            await asyncio.shield(agent.destroyed)

    async def _read(
        self, stub: PeerStub, query: Query, report: Callable[[Inventories], None]
    ) -> None:
        """Make the `Read` call, and listen until it ends."""
        self._stream = HeartbeatStream(stub.Read(), self._timeout)
        try:
            await first_to_end(self._listen(query, report), self._open(query))
        finally:
            self._stream.hang_up()

    async def _open(self, query: Query) -> NoReturn:
        """Send the query, and then heartbeats."""
        tenant = tenant_of(query.model)
        request = pb.Open(
            oldest_version=messages.TENANT_VERSION if tenant else messages.OLDEST_VERSION,
            newest_version=messages.NEWEST_VERSION,
            timeout=self._timeout,
            ticket=self._ticket,
            model=wire.model_message(query.model),
            groups=[space.group_name for space in query.spaces],
            keys=query.keys.tobytes(),
            tenant=tenant,
        )
        await self._stream.send(pb.FromReader(open=request))
        await self._stream.beat(pb.FromReader())

    async def _listen(self, query: Query, report: Callable[[Inventories], None]) -> None:
        while message := await self._stream.receive():
            if message.HasField("failure"):
                raise PullFailed(message.failure[:1000])
            if message.HasField("offer"):
                if tenant_of(query.model) and message.offer.version < messages.TENANT_VERSION:
                    raise messages.malformed("an offer in a version without tenants")
                offered = messages.offer_from(message.offer, query.spaces, len(query.keys))
                if not self._ticket and any(i.growing.any() for i in offered.values()):
                    raise messages.malformed("a promise of blocks without a lease")
                self._has_offered = True
                if not self._ticket:
                    model = query.model
                    self._screen.check_source(tenant_of(model), model.name, message.offer.cleared)
                report(await self._screen.without_removed(offered, query.keys))
            elif self._filling and self._replies.empty():
                self._replies.put_nowait(message)
            else:
                raise messages.malformed("an answer to nothing")

    async def _request_write(self, agent: Agent, copies: Sequence[Copy]) -> None:
        """Ask the node to write to `agent`, and wait until it says that all has landed."""
        group = self._spaces.index(copies[0].frame.space)
        write = pb.Write(
            lanes=messages.lane_messages(await agent.metadata()),
            copies=[messages.copy_message(group, copy) for copy in copies],
        )
        reply = await self._ask(pb.FromReader(write=write))
        if reply.HasField("greeting"):
            await agent.await_greeting(reply.greeting, self._timeout)
            reply = await self._ask(pb.FromReader(greeted=reply.greeting))
        if reply.written != sum(copy.size for copy in copies):
            raise messages.malformed("another number of bytes than was asked for")

    async def _ask(self, message: pb.FromReader) -> pb.FromSource:
        await self._stream.send(message)
        reply = await self._replies.get()
        if isinstance(reply, str):
            raise PullFailed(reply)
        return reply

    def _named(self, error: PullFailed) -> PullFailed:
        return type(error)(f"the pull from {self.name} failed: {error}")
