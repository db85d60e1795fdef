"""The reader's view of each node that a pull may take blocks from."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from kvd.errors import PullFailed
from kvd.fetch.inventory import Holding, Inventory
from kvd.fetch.tasks import first_to_end
from kvd.geometry.model import Model, Space
from kvd.peer import messages
from kvd.peer.addresses import Address
from kvd.peer.heartbeat_stream import Line, Silence
from kvd.peer.nixl.agents import Agent
from kvd.peer.reader.dialer import Dialer
from kvd.peer.server.offer import Offer
from kvd.protocol import wire
from kvd.store import Lease, Store
from kvd.v1 import peer_pb2 as pb
from kvd.v1.peer_pb2_grpc import PeerStub

log = logging.getLogger(__name__)


class Source:
    """While `follow` runs, `offered` is the node's latest word, or `failure` says why not."""

    def __init__(self) -> None:
        self.offered: dict[Space, Inventory] | None = None
        self.failure: PullFailed | None = None
        self._changed: Callable[[], None] = lambda: None

    async def follow(
        self, model: Model, spaces: Sequence[Space], keys: np.ndarray, changed: Callable[[], None]
    ) -> None:
        self._changed = changed
        try:
            await self._follow(model, spaces, keys)
        except PullFailed as error:
            self.fail(error)
        except Exception as error:
            log.exception("a pull failed")
            self.fail(PullFailed(f"the daemon failed ({error!r}); see its log, and report this"))

    def fail(self, error: PullFailed) -> None:
        self.failure = self.failure or error
        self._changed()

    async def _follow(self, model: Model, spaces: Sequence[Space], keys: np.ndarray) -> None:
        raise NotImplementedError


class OwnLease(Source):
    """A lease on this node. Its blocks need not travel, but a pull waits for those to come."""

    def __init__(self, store: Store, lease: Lease) -> None:
        super().__init__()
        self._store = store
        self._lease = lease

    async def _follow(self, model: Model, spaces: Sequence[Space], keys: np.ndarray) -> None:
        with closing(Offer(self._store, self._lease, model, keys)) as offer:
            await offer.pin(spaces)
            async for inventories in offer.inventories():
                self.offered = {
                    space: Inventory([Holding((), h.growing) for h in holdings], kinds)
                    for space, (holdings, kinds) in inventories.items()
                }
                self._changed()
            await asyncio.Future()  # the pins must last


class Remote(Source):
    """`slow` is whether its failure took time, or came in the middle of a transfer."""

    def __init__(self, dialer: Dialer, address: Address, ticket: str, timeout: float) -> None:
        super().__init__()
        self._dialer = dialer
        self._ticket = ticket
        self._timeout = timeout
        self._replies: asyncio.Queue[pb.FromSource | None] = asyncio.Queue()
        self._writing = False
        self.address = address
        self.slow = False

    def fail(self, error: PullFailed) -> None:
        if not self.failure:
            self.slow = self._writing or isinstance(error, Silence)
        super().fail(PullFailed(f"the pull from {self.address} failed: {error}"))
        self._replies.put_nowait(None)

    async def write(self, agent: Agent, copies: list[pb.Write.Copy], size: int) -> None:
        """If this does not return, the node may write to the slots for as long as `agent` lives."""
        self._writing = True
        try:
            await self._ask(agent, copies, size)
        except PullFailed as error:
            self.fail(error)
            raise self.failure or error from None
        finally:
            self._writing = False

    async def _ask(self, agent: Agent, copies: list[pb.Write.Copy], size: int) -> None:
        write = pb.Write(lanes=messages.lane_messages(await agent.metadata()), copies=copies)
        await self._line.send(pb.FromReader(write=write))
        reply = await self._replies.get()
        if reply and reply.HasField("greeting"):
            await agent.await_greeting(reply.greeting, self._timeout)
            await self._line.send(pb.FromReader(greeted=reply.greeting))
            reply = await self._replies.get()
        if not reply or reply.written != size:
            raise self.failure or messages.malformed("another number of bytes than was asked for")

    async def _follow(self, model: Model, spaces: Sequence[Space], keys: np.ndarray) -> None:
        request = pb.Open(
            oldest_version=messages.OLDEST_VERSION,
            newest_version=messages.NEWEST_VERSION,
            timeout=self._timeout,
            ticket=self._ticket,
            model=wire.model_message(model),
            groups=[space.group_name for space in spaces],
            keys=keys.tobytes(),
        )

        async def speak() -> None:
            await self._line.send(pb.FromReader(open=request))
            await self._line.beat(pb.FromReader())

        async def converse(stub: PeerStub) -> None:
            self._line = Line(stub.Read(), self._timeout)
            try:
                await first_to_end(self._listen(spaces, len(keys)), speak())
            finally:
                self._line.hang_up()

        await self._dialer.call(self.address, converse, lambda: self.offered is None)
        raise PullFailed("the connection closed; recompute the blocks")

    async def _listen(self, spaces: Sequence[Space], keys: int) -> None:
        while message := await self._line.receive():
            if message.HasField("failure"):
                raise PullFailed(message.failure[:1000])
            if message.HasField("offer"):
                offered = messages.offer_from(message.offer, spaces, keys)
                if not self._ticket and any(i.growing.any() for i in offered.values()):
                    raise messages.malformed("a promise of blocks without a lease")
                self.offered = offered
                self._changed()
            elif self._writing and self._replies.empty():
                self._replies.put_nowait(message)
            else:
                raise messages.malformed("an answer to nothing")
