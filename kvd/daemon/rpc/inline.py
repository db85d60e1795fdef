"""Puts and gets whose bytes travel in the call, for clients without shared memory."""

import asyncio
import math
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
import numpy as np

from kvd.copy import Mover
from kvd.daemon.rpc.budget import Budget
from kvd.daemon.rpc.http2.call import Call
from kvd.daemon.rpc.inline_wire import blank_reply, shorter_reply
from kvd.daemon.unpacking import Unpacked, unpack
from kvd.daemon.workers.planning import is_intricate
from kvd.daemon.workers.transfers import Endpoint, Transfers
from kvd.errors import InvalidRequest, Miss, Unavailable
from kvd.geometry.layout import dense_tensor, layout_of
from kvd.geometry.model import OPERATOR, space_of
from kvd.geometry.plan import forget_plans
from kvd.geometry.request import Request, request_of
from kvd.geometry.shard import want_of
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb

_MAX_DATA_BYTES = wire.MAX_MESSAGE_BYTES - (1 << 20)
_BUDGET_BYTES = 16 << 20  # under way, at which the next call waits
_MAX_UNSENT_BYTES = 256 << 20
_SMALL_BYTES = 1 << 20
_TURN_SECONDS = 5.0


class InlineCalls:
    """Serves one tenant's Put and Get, on serialized messages. Large ones go one at a time."""

    def __init__(self, transfers: Transfers, mover: Mover, tenant: str) -> None:
        self._transfers, self._mover, self._tenant = transfers, mover, tenant
        self._budget = Budget(_BUDGET_BYTES, _TURN_SECONDS)
        self._small_gets = Budget(_BUDGET_BYTES, _TURN_SECONDS)
        # Replies that are yet to be sent. They are kept for as long as their client lives.
        self._unsent = {self._budget: 0, self._small_gets: 0}

    async def put(self, _: Any, context: Call) -> bytes:
        # Its size is known only once it is read.
        async with self._budget.take(wire.MAX_MESSAGE_BYTES) as lower:
            message = await context.read()
            if message is grpc.aio.EOF:
                raise InvalidRequest("the call has no message; send one PutRequest")
            lower(len(message))
            request = await unpack(pb.PutRequest, message)
            await (await self._blocks_of(request)).put(request.data())
        return pb.PutReply().SerializeToString()

    async def get(self, message: memoryview, context: Call) -> None:
        blocks = await self._blocks_of(await unpack(pb.GetRequest, message))
        if blocks.size > _MAX_DATA_BYTES:
            raise InvalidRequest(
                f"these blocks have {blocks.size} bytes and a reply holds {_MAX_DATA_BYTES}; "
                "ask for fewer at a time"
            )
        budget = self._budget if blocks.size > _SMALL_BYTES else self._small_gets
        async with budget.take(blocks.size):
            if (unsent := self._unsent[budget]) >= _MAX_UNSENT_BYTES:
                raise Unavailable(
                    f"{unsent >> 20} MiB of inline replies wait for a client that does not read "
                    "them; resume or end that client"
                )
            self._unsent[budget] += blocks.size
            try:
                reply = await blocks.get()
                with suppress(Exception):  # the client has gone
                    await context.write(reply)
            finally:
                self._unsent[budget] -= blocks.size

    async def _blocks_of(self, request: Unpacked[Any]) -> "InlineBlocks":
        message, keys = request.message.blocks, await request.keys()
        read = partial(InlineBlocks, message, keys, self._transfers, self._mover, self._tenant)
        is_slow = wire.is_slow_to_read(message.model, [message.shard])
        return await asyncio.to_thread(read) if is_slow else read()


class InlineBlocks:
    """The array of an `Inline` message, seen as a worker's pages."""

    def __init__(
        self,
        message: pb.Inline,
        keys: np.ndarray,
        transfers: Transfers,
        mover: Mover,
        tenant: str = OPERATOR,
    ) -> None:
        self._message, self._transfers, self._mover = message, transfers, mover
        self._space = space_of(wire.model_from(message.model, tenant), message.group or None)
        self._shard = wire.shard_from(message.shard)
        self._keys = keys
        self._letters = message.layout or "BLKNHD"
        if not self._letters.startswith("B"):
            raise InvalidRequest(f"inline layout {self._letters!r} must start with B, the key")
        region, group = want_of(self._space, self._shard).region, self._space.group
        layers, heads, tokens = (axis.bit_count() for axis in region)
        sizes = {"L": layers, "K": group.planes, "N": tokens, "H": heads, "D": group.head_dim}
        self._shape = [len(self._keys), *(sizes.get(letter, 1) for letter in self._letters[1:7])]
        self._is_intricate = is_intricate(region)
        self.size = math.prod(self._shape) * self._space.item_size

    async def put(self, data: bytes | np.ndarray) -> None:
        if len(data) != self.size:
            raise InvalidRequest(
                f"data has {len(data)} bytes; give {self.size}, for shape {self._shape} in "
                f"layout {self._letters!r}"
            )
        if len(self._keys):
            await self._copy(np.frombuffer(data, np.uint8), to_pool=True)

    async def get(self) -> memoryview:
        """A serialized GetReply."""
        keys = len(self._keys)
        reply, data = blank_reply(keys, self.size)
        if keys:
            try:
                await self._copy(data, to_pool=False)
            except Miss as miss:
                part = data[: self.size // keys * miss.loaded]
                return await asyncio.to_thread(shorter_reply, miss.loaded, part)
        return reply

    async def _copy(self, data: np.ndarray, to_pool: bool) -> None:
        describe = partial(self._describe, data, to_pool)
        worker, request = await asyncio.to_thread(describe) if self._is_intricate else describe()
        try:
            await self._transfers.run(worker, self._keys, request, to_pool, None)
        finally:
            forget_plans(worker.layout)  # no other call has this layout

    def _describe(self, data: np.ndarray, to_pool: bool) -> tuple[Endpoint, Request]:
        tensor = dense_tensor(data.ctypes.data, self._shape, self._space.item_size)
        layout = layout_of(self._space, self._shard, self._letters, [[tensor]])
        tail = self._message.tail if self._message.HasField("tail") else None
        count = len(self._keys)
        pages = np.arange(
            count if tail is None else count - 1 + layout.pages_for(min(tail, 1 << 16))
        )
        request = request_of(layout, count, pages, None, tail, to_pool)
        return Endpoint(layout, self._mover, "inline"), request
