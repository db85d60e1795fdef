"""Another node as a source: the reader's end of the peer protocol."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from kvd.errors import PullFailed
from kvd.fetch.inventory import Inventories
from kvd.fetch.source import Copy, Query, Source
from kvd.fetch.tasks import first_to_end
from kvd.geometry import limits
from kvd.geometry.model import Space, tenant_of
from kvd.peer import messages, metrics
from kvd.peer.addresses import Address
from kvd.peer.clearing.screen import Screen
from kvd.peer.direct.landing import Landing
from kvd.peer.heartbeat_stream import HeartbeatStream
from kvd.peer.nixl.agents import Agent
from kvd.peer.reader.dialer import Dialer
from kvd.peer.transports import Transports
from kvd.protocol import wire
from kvd.system import turns
from kvd.v1 import peer_pb2 as pb
from kvd.v1.peer_pb2_grpc import PeerStub


class _TakesNoParts(Exception):
    """The node is older, and has offered only the first part of the keys."""


class PeerSource(Source):
    """One call to a node's peer port. The bytes come through NIXL, or directly.

    With a ticket it offers that lease's blocks, and with "" any that it has.
    """

    def __init__(
        self,
        dialer: Dialer,
        transports: Transports,
        screen: Screen,
        address: Address,
        ticket: str,
        timeout: float,
    ) -> None:
        self.name = str(address)
        self.address = address
        self.failed_in_transfer = False
        self._dialer = dialer
        self._transports = transports
        self._screen = screen
        self._ticket = ticket
        self._timeout = timeout
        self._spaces: list[Space] = []
        self._has_offered = False
        self._is_in_parts = False  # the keys are
        self._filling = asyncio.Lock()  # the node takes one `Write` at a time
        self._is_unanswered = False  # a `Write` has been sent, and has not ended well
        # The node's replies to `fill`, and then why the call has ended.
        self._replies: asyncio.Queue[pb.FromSource | str] = asyncio.Queue()
        self._fences: list[asyncio.Future[None]] = []  # until which failed fills may still write
        self._can_direct = self._is_libfabric = False
        self._pid = 0  # the node's process, if its memory can be read

    async def offer(self, query: Query, report: Callable[[Inventories], None]) -> NoReturn:
        self._spaces, self._is_in_parts = query.spaces, len(query.keys) > messages.PART_KEYS
        read = partial(self._read, query=query, report=report)
        call = partial(self._dialer.call, self.address, read, lambda: not self._has_offered)
        try:
            try:
                await call()
            except _TakesNoParts:
                self._is_in_parts = False
                await call()
            raise PullFailed("the connection closed; recompute the blocks")
        except PullFailed as error:
            self._replies.put_nowait(str(error))
            raise self._named(error) from None
        except Exception as error:
            self._replies.put_nowait(repr(error))
            raise

    async def fill(self, copies: Sequence[Copy]) -> Sequence[int]:
        group, transports = self._spaces.index(copies[0].frame.space), self._transports
        write = pb.Write(copies=[m for copy in copies for m in messages.copy_messages(group, copy)])
        is_direct = self._pid or (
            self._can_direct and await transports.prefers_direct(self.address.host, copies)
        )
        landing = Landing(copies, self._pid, self._timeout) if is_direct else None
        size = sum(copy.size for copy in copies)
        async with self._filling:
            if self._is_unanswered:  # its late answer would pass for this one's
                raise self._named(PullFailed("a transfer was cut short; recompute the blocks"))
            try:
                if landing:
                    await self._fill_directly(write, landing, size)
                else:
                    await self._fill_by_nixl(write, size)
            except PullFailed as error:
                self.failed_in_transfer = True
                raise self._named(error) from None
            self._is_unanswered = False
        return ()

    async def fence(self) -> None:
        for fence in self._fences:
            await asyncio.shield(fence)

    async def _read(
        self, stub: PeerStub, query: Query, report: Callable[[Inventories], None]
    ) -> None:
        """Make the `Read` call, and listen until it ends."""
        self._stream = HeartbeatStream(stub.Read(), self._timeout)
        end = self._stream.hang_up
        try:
            await first_to_end(self._listen(query, report), self._open(query))
        except asyncio.CancelledError:  # the pull is over
            if self._has_offered and not self._is_unanswered:
                end = self._stream.finish
            raise
        finally:
            end()

    async def _open(self, query: Query) -> NoReturn:
        """Send the query, and then heartbeats."""
        tenant, keys = tenant_of(query.model), query.keys
        step = messages.PART_KEYS if self._is_in_parts else limits.MAX_KEYS
        request = pb.Open(
            oldest_version=messages.TENANT_VERSION if tenant else messages.OLDEST_VERSION,
            newest_version=messages.NEWEST_VERSION,
            timeout=self._timeout,
            ticket=self._ticket,
            groups=[space.group_name for space in query.spaces],
            tenant=tenant,
            key_count=len(keys) if self._is_in_parts else 0,
        )
        message = pb.FromReader(open=request)
        # Either may have megabytes, which a constructor would copy slowly, and twice.
        message.open.model.CopyFrom(await wire.write_model(query.model))
        message.open.keys = keys[:step].tobytes()
        await self._stream.send(message)
        del message
        for start in range(step, len(keys), step):
            await turns.stand_back()
            await self._stream.send(pb.FromReader(more_keys=keys[start : start + step].tobytes()))
        await self._stream.beat(pb.FromReader())

    async def _listen(self, query: Query, report: Callable[[Inventories], None]) -> None:
        while message := await self._stream.receive():
            if message.HasField("failure"):
                raise PullFailed(message.failure[:1000])
            if message.HasField("offer"):
                if tenant_of(query.model) and message.offer.version < messages.TENANT_VERSION:
                    raise messages.malformed("an offer in a version without tenants")
                if self._is_in_parts and message.offer.version < messages.PARTS_VERSION:
                    raise _TakesNoParts
                offered = await messages.offer_from(message.offer, query.spaces, len(query.keys))
                if not self._ticket and any(i.growing.any() for i in offered.values()):
                    raise messages.malformed("a promise of blocks without a lease")
                if not self._has_offered:
                    self._note_ways(message.offer)
                self._has_offered = True
                if not self._ticket or message.offer.HasField("cleared"):
                    self._screen.check_source(
                        query.model, message.offer.cleared, bool(self._ticket)
                    )
                report(await self._screen.without_removed(offered, query.keys))
            elif self._filling.locked() and self._is_unanswered and self._replies.empty():
                self._replies.put_nowait(message)
            else:
                raise messages.malformed("an answer to nothing")

    def _note_ways(self, offer: pb.Offer) -> None:
        transports, host = self._transports, self.address.host
        self._can_direct, self._pid = offer.direct, transports.readable_pid(offer, host)
        self._is_libfabric = offer.libfabric and transports.prefers_libfabric(host.is_loopback)

    async def _fill_directly(self, write: pb.Write, landing: Landing, size: int) -> None:
        """The node's word that it has written also proves that it kept the blocks until the end."""
        try:
            with self._transports.receiver.expecting(self.address.host, landing) as direct:
                direct.reads_memory = bool(self._pid)
                write.direct.CopyFrom(direct)
                reply = await self._ask(pb.FromReader(write=write))
            if not (landing.fenced.done() and reply.written == landing.landed == size):
                raise messages.malformed("another number of bytes than was asked for")
        except BaseException:
            self._fences.append(asyncio.wrap_future(landing.fenced))
            raise
        metrics.DIRECT_BYTES.labels("memory" if self._pid else "tcp").inc(size)

    async def _fill_by_nixl(self, write: pb.Write, size: int) -> None:
        agents = self._transports.agents
        with agents.towards(self.address.host, self._is_libfabric).in_use() as agent:
            try:
                await self._request_write(agent, write, size)
            except BaseException:
                agent.retire()  # nothing else stops NIXL's writes
                self._fences.append(agent.destroyed)
                raise

    async def _request_write(self, agent: Agent, write: pb.Write, size: int) -> None:
        """Ask the node to write to `agent`, and wait until all has landed."""
        write.lanes.extend(messages.lane_messages(await agent.metadata()))
        write.receipt = secrets.token_hex(16) if self._is_libfabric else ""
        reply = await self._ask(pb.FromReader(write=write))
        if write.receipt and reply.HasField("introduction"):
            await agent.meet(messages.lanes_from([reply.introduction])[0], self._timeout)
            reply = await self._ask(pb.FromReader(introduced=True))
        if reply.HasField("greeting"):
            await agent.await_greeting(reply.greeting, self._timeout)
            reply = await self._ask(pb.FromReader(greeted=reply.greeting))
        if reply.written != size:
            raise messages.malformed("another number of bytes than was asked for")
        if write.receipt:
            await agent.await_landing(write.receipt, size, self._timeout)

    async def _ask(self, message: pb.FromReader) -> pb.FromSource:
        self._is_unanswered = True
        await self._stream.send(message)
        reply = await self._replies.get()
        if isinstance(reply, str):
            raise PullFailed(reply)
        return reply

    def _named(self, error: PullFailed) -> PullFailed:
        return type(error)(f"the pull from {self.name} failed: {error}")
