"""Puts and gets whose bytes travel in the call, for clients without shared memory."""

import math

import numpy as np

from kvd import wire
from kvd.copy import Mover
from kvd.daemon.transfers import Endpoint, Transfers
from kvd.errors import InvalidRequest, Miss
from kvd.geometry.layout import dense_tensor, layout_of
from kvd.geometry.model import space_of
from kvd.geometry.request import Request, request_of
from kvd.geometry.shard import want_of
from kvd.store.keys import pack_keys
from kvd.v1 import kvd_pb2 as pb

_MAX_DATA_BYTES = wire.MAX_MESSAGE_BYTES - (1 << 20)


class InlineBlocks:
    """The array of an `Inline` message, seen as a worker's pages."""

    def __init__(self, message: pb.Inline, transfers: Transfers, mover: Mover) -> None:
        self._message, self._transfers, self._mover = message, transfers, mover
        self._space = space_of(wire.model_from(message.model), message.group or None)
        self._shard = wire.shard_from(message.shard)
        self._keys = pack_keys(message.keys)
        self._letters = message.layout or "BLKNHD"
        if not self._letters.startswith("B"):
            raise InvalidRequest(f"inline layout {self._letters!r} must start with B, the key")
        region, group = want_of(self._space, self._shard).region, self._space.group
        layers, heads, tokens = (axis.bit_count() for axis in region)
        sizes = {"L": layers, "K": group.planes, "N": tokens, "H": heads, "D": group.head_dim}
        self._shape = [len(self._keys), *(sizes.get(letter, 1) for letter in self._letters[1:7])]
        self._size = math.prod(self._shape) * self._space.item_size

    async def put(self, data: bytes) -> None:
        if len(data) != self._size:
            raise InvalidRequest(
                f"data has {len(data)} bytes; give {self._size}, for shape {self._shape} in "
                f"layout {self._letters!r}"
            )
        if len(self._keys):
            worker, request = self._describe(np.frombuffer(data, np.uint8), to_pool=True)
            await self._transfers.put(worker, self._keys, request)

    async def get(self) -> pb.GetReply:
        if self._size > _MAX_DATA_BYTES:
            raise InvalidRequest(
                f"these blocks have {self._size} bytes and a reply holds {_MAX_DATA_BYTES}; "
                "ask for fewer at a time"
            )
        loaded = len(self._keys)
        if not loaded:
            return pb.GetReply()
        data = np.zeros(self._size, np.uint8)
        worker, request = self._describe(data, to_pool=False)
        try:
            await self._transfers.get(worker, self._keys, request)
        except Miss as miss:
            loaded = miss.loaded
        return pb.GetReply(loaded=loaded, data=data.reshape(len(self._keys), -1)[:loaded].tobytes())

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
