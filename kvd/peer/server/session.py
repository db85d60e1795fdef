"""Serves one pull of another node."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from kvd.errors import PullFailed
from kvd.fetch.selection import travelling_bytes
from kvd.fetch.source import Query
from kvd.fetch.staging import Staging
from kvd.fetch.tasks import first_to_end
from kvd.geometry import limits
from kvd.geometry.model import Space, space_of, tenant_of
from kvd.geometry.piece import Frame, Piece, Shape
from kvd.peer import messages, metrics
from kvd.peer.addresses import Host
from kvd.peer.clearing.screen import Screen
from kvd.peer.heartbeat_stream import HeartbeatStream
from kvd.peer.messages import malformed
from kvd.peer.nixl.descriptors import SlotCopy, batches_of
from kvd.peer.server.offer import Offer
from kvd.peer.server.staged import StagedCopy, StagedOffer
from kvd.peer.tickets import lease_ended
from kvd.peer.transports import Transports
from kvd.protocol import wire
from kvd.store import Lease, Store, Use, kept
from kvd.system import turns
from kvd.system.prefault import populate
from kvd.v1 import peer_pb2 as pb


class Session:
    """One `Read` call: sends offers, and writes the blocks that the reader asks for."""

    def __init__(
        self,
        store: Store,
        staging: Staging | None,
        transports: Transports,
        screen: Screen | None,
        stream: HeartbeatStream,
        reader: Host,
    ) -> None:
        self._store = store
        self._staging = staging
        self._transports = transports
        self._screen = screen
        self._stream = stream
        self._reader = reader
        self._inbox: asyncio.Queue[pb.FromReader] = asyncio.Queue(1)
        self._sent: dict[Space, int] = {}  # how far into the keys the reader has asked
        self._has_greeted = False  # during this `Write`

    async def serve(self, request: pb.Open, version: int, lease: Lease | None) -> None:
        model = await wire.read_model(request.model, request.tenant)
        keys = await self._all_keys(request)
        if len(set(request.groups)) < len(request.groups):
            raise malformed("a group twice")
        spaces = [space_of(model, name) for name in request.groups]
        self._cleared = self._screen.cleared(tenant_of(model), model.name) if self._screen else 0
        # A ticket lets its bearer read the lease's blocks, and no others.
        self._staged = StagedOffer(None if lease else self._staging, Query(model, spaces, keys))
        offer = Offer(self._store, lease, model, keys)
        try:
            async with self._staged.open():
                await first_to_end(
                    self._listen(),
                    self._stream.beat(pb.FromSource()),
                    self._make_offers(offer, spaces, version),
                    self._serve_writes(offer, version),
                )
        finally:
            ending = self._ending(offer, Use.HANDOFF if lease else Use.PULL)
            turns.to_the_end(ending, turns.is_long(self._sent.values()))

    async def _all_keys(self, request: pb.Open) -> np.ndarray:
        """The keys of an `Open`, and of the parts that follow it."""
        part = messages.keys_from(request.keys)
        if request.key_count > limits.MAX_KEYS:
            raise malformed("too many keys")
        keys, done = np.empty((request.key_count or len(part), 5), np.uint64), 0
        if request.key_count:
            await asyncio.to_thread(populate, keys.ctypes.data, keys.nbytes)
        while done + len(part) <= len(keys):
            keys[done : done + len(part)] = part
            if (done := done + len(part)) == len(keys):
                return keys
            message = await self._stream.receive()
            if not len(part := messages.keys_from(message.more_keys if message else b"")):
                break
        raise malformed("another number of keys than it announced")

    def _ending(self, offer: Offer, kind: Use) -> turns.Steps[None]:
        """Count what was sent as used, and let go of the offer."""
        with closing(offer):
            for space, sent in self._sent.items():
                yield from self._store.using(offer.rows[space].__getitem__, kept(space, sent), kind)

    async def _listen(self) -> None:
        while message := await self._stream.receive():
            if self._inbox.full():
                raise malformed("a request before the last was answered")
            self._inbox.put_nowait(message)

    async def _make_offers(self, offer: Offer, spaces: list[Space], version: int) -> None:
        await offer.pin(spaces)
        if fewer := self._staged.leaving_room(offer.rows, self._store.pool.capacity // 2):
            offer.narrow(fewer)
        try:
            async for inventories in offer.inventories():
                offered = await self._staged.added_to(inventories)
                message = await messages.offer_message(version, offered)
                if self._screen:
                    message.cleared = self._cleared
                self._transports.describe_in(message, self._reader)
                await self._stream.send(pb.FromSource(offer=message))
            await offer.wait_until_unwelcome()
            raise lease_ended()
        except PullFailed:
            # The lease has ended, but a reader that has begun to fetch waits for no more blocks.
            if not self._sent:
                raise
        await asyncio.Future()

    async def _serve_writes(self, offer: Offer, version: int) -> None:
        while True:
            write = (await self._inbox.get()).write
            messages.check_way(write)
            copies, staged = [], []
            for message in write.copies:
                here, beyond = self._checked(offer, message, version)
                copies += here
                staged += beyond
                await asyncio.sleep(0)
            self._has_greeted = False
            if copies or not staged:
                await self._write(write, copies, partial(self._pinned, offer))
            if staged:
                await self._staged.send(staged, partial(self._write, write))
            size = sum(copy.size for copy in copies)
            size += sum(travelling_bytes(c.target, c.piece.length) * len(c.slots) for c in staged)
            metrics.SERVED_BYTES.inc(size)
            await self._stream.send(pb.FromSource(written=size))

    async def _write(
        self, write: pb.Write, copies: list[SlotCopy], hold: Callable[[], ExitStack]
    ) -> None:
        transports, reader, timeout = self._transports, self._reader, self._stream.timeout
        if write.HasField("direct"):
            return await transports.sender.write(reader, write.direct, copies, hold, timeout)
        if write.receipt and not transports.prefers_libfabric(reader.is_loopback):
            raise malformed("a request for LIBFABRIC, which was not offered")
        with transports.agents.towards(reader, bool(write.receipt)).in_use() as agent:
            metadata = [lane.metadata for lane in write.lanes]
            await agent.write(metadata, batches_of(copies), self, write.receipt, hold, timeout)

    def _pinned(self, offer: Offer) -> ExitStack:
        """Pin the offer past this call: NIXL must not find the slots' next owners there."""
        pins = ExitStack()
        for space, rows in offer.rows.items():
            pins.enter_context(self._store.hold(space, rows))
        return pins

    async def introduce(self, metadata: bytes) -> None:
        """Wait until the reader has loaded this node's agent."""
        self._check_first_greeting()
        await self._stream.send(pb.FromSource(introduction=messages.lane_messages([metadata])[0]))
        if not (await self._inbox.get()).introduced:
            raise malformed("no answer to an introduction")

    async def confirm(self, greeting: str) -> None:
        """Wait for the reader's word that the greeting has reached each of its lanes."""
        self._check_first_greeting()
        self._has_greeted = True
        await self._stream.send(pb.FromSource(greeting=greeting))
        if (await self._inbox.get()).greeted != greeting:
            raise malformed("no answer to a greeting")

    def _check_first_greeting(self) -> None:
        if self._has_greeted:  # a reader answers only one for each `Write`
            raise PullFailed("the source's disk is too slow; recompute the blocks")

    def _checked(
        self, offer: Offer, message: pb.Write.Copy, version: int
    ) -> tuple[list[SlotCopy], list[StagedCopy]]:
        """A reader's copy, checked against the offer: what this pool has of it, and the rest."""
        if message.group >= len(offer.rows):
            raise malformed("a group that was not offered")
        space, rows = list(offer.rows.items())[message.group]
        piece = messages.piece_from(space, message.piece)
        frame = piece.frame
        region = messages.region_from(message.region, frame.region._replace(layers=piece.layers))
        target = frame.narrowed(region)
        if frame.packing and region.tokens != frame.region.tokens:
            raise malformed("a region that cuts packed pages")
        keys = messages.array_from(message.keys, "<u4", "keys")
        slots = messages.array_from(message.slots, "<i8", "slots")
        fits = 0 < len(keys) == len(slots) <= messages.MAX_COPY_KEYS
        if not fits or not travelling_bytes(target, piece.length):
            raise malformed("a copy that is empty or too long")
        if keys.max() >= len(rows) or slots.min() < 0 or slots.max() >= 1 << 62:
            raise malformed("a key or an address out of range")
        if self._store.removed(rows[keys][rows[keys] != 0]).any():
            raise PullFailed("the source has removed a block that it offered; recompute it")
        found = self._find(rows[keys], piece, version)
        self._sent[space] = max(self._sent.get(space, 0), int(keys.max()) + 1)
        copies, staged, rest = [], [], np.ones(len(keys), np.bool_)
        for own, extents in found.items():
            held = extents != 0
            addresses = np.column_stack([self._store.addresses(extents[held]), slots[held]])
            copies.append(SlotCopy(own, target, piece.length, addresses))
            rest &= ~held
        keys, slots = keys[rest].astype(np.int64), slots[rest]
        for shape, have in self._staged.shapes(space, keys) if len(keys) else ():
            if (index := _index_of(piece, shape, version)) is None:
                raise PullFailed("a block was asked for that the source did not offer; report this")
            staged.append(StagedCopy(shape[index], target, keys[have], slots[have]))
        return copies, staged

    def _find(self, rows: np.ndarray, wanted: Piece, version: int) -> dict[Frame, np.ndarray]:
        """Each block's slot with this piece, under that slot's real frame, and else 0."""
        found: dict[Frame, np.ndarray] = {}
        for run in self._store.survey(rows):
            if (index := _index_of(wanted, run.shape, version)) is not None:
                extents = found.setdefault(run.shape[index].frame, np.zeros(len(rows), np.int64))
                extents[run.start : run.stop] = run.extents[:, index]
        return found


def _index_of(wanted: Piece, shape: Shape, version: int) -> int | None:
    """Where a shape has the piece that a reader names. It may have gained layers since."""
    for index, piece in enumerate(shape):
        offered = messages.as_offered(piece, version)
        if offered._replace(layers=piece.layers & wanted.layers) == wanted:
            return index
    return None
