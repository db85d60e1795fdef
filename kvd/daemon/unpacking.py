"""Reads a request, with its keys and pages as arrays, without a long pause of the event loop."""

import asyncio
from typing import Any, Generic, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from kvd.daemon.wire_fields import lift, numbers_in
from kvd.errors import InvalidRequest
from kvd.geometry import limits
from kvd.store import pack_keys, pack_keys_at
from kvd.system import turns

_M = TypeVar("_M")

_PLAIN_BYTES = 2048  # up to here protobuf is quicker
LOOP_BYTES = 1 << 20  # more is read on a thread
_KEYS_AT_ONCE = 4096
# The fields that protobuf would copy, the longest first, and how often each may stand.
_LONG_FIELDS = {"data": 1, "keys": limits.MAX_KEYS, "pages": 1, "blocks": 1}
# The messages within a request that list layers.
_LONG_PARTS, _MOST_PARTS = {"model", "groups", "shards"}, max(limits.MAX_GROUPS, limits.MAX_SHARDS)
_BYTES_AT_ONCE = 64 << 10


class Unpacked(Generic[_M]):
    """A request. Take its keys, pages and data from here: `message` may lack them."""

    def __init__(self, kind: type[_M], serialized: bytes | memoryview) -> None:
        self._keys: tuple[np.ndarray, np.ndarray] | None = None  # bytes, and places in them
        self._pages: np.ndarray | None = None
        self._data: np.ndarray | None = None
        try:
            message, is_plain = kind(), len(serialized) <= _PLAIN_BYTES
            if is_plain or not self._lift(message, np.frombuffer(serialized, np.uint8)):
                self._keys = self._pages = self._data = None
                message = kind.FromString(serialized)  # type: ignore[attr-defined]
        except DecodeError:
            raise InvalidRequest(f"the message is no {kind.__name__}; see kvd.proto") from None
        self.message: _M = message
        self._plain: Any = message

    async def keys(self) -> np.ndarray:
        """The packed keys: its own, or those of its `blocks`."""
        if self._keys is None:
            return pack_keys(getattr(self._plain, "blocks", self._plain).keys)
        return await turns.in_turns(pack_keys_at(*self._keys), len(self._keys[1]) > _KEYS_AT_ONCE)

    def pages(self) -> np.ndarray:
        if self._pages is None:
            limits.at_most(len(self._plain.pages), limits.MAX_PAGES, "pages")
            return np.array(self._plain.pages[:], np.int64)
        return self._pages

    def data(self) -> np.ndarray:
        return np.frombuffer(self._plain.data, np.uint8) if self._data is None else self._data

    def _lift(self, message: Any, data: np.ndarray) -> bool:
        """Fill a message, and note its long fields apart. False if its form is unusual."""
        fields, blocks = message.DESCRIPTOR.fields_by_name, None
        for name, most in _LONG_FIELDS.items():
            if name not in fields:
                continue
            if (found := lift(data, fields[name].number, most)) is None:
                return False
            places, rest = found
            value = data[places[0, 0] : places[0, 1]] if len(places) else data[:0]
            if name == "keys":
                self._keys = data, places
            elif name == "data":
                self._data = value
            elif name == "blocks":
                blocks = value
            elif (pages := numbers_in(value, limits.MAX_PAGES)) is not None:
                self._pages = pages
            else:
                return False
            data = rest
        _merge(message, data)
        return blocks is None or self._lift(message.blocks, blocks)


def _merge(message: Any, data: np.ndarray) -> None:
    """Parse into a message. Protobuf keeps the GIL, so a long one goes part by part."""
    for field in message.DESCRIPTOR.fields if len(data) > _BYTES_AT_ONCE else ():
        is_long = field.name in _LONG_PARTS and field.message_type
        if is_long and (found := lift(data, field.number, _MOST_PARTS)):
            (places, rest), own = found, getattr(message, field.name)
            for start, stop in places.tolist():
                _merge(own.add() if hasattr(own, "add") else own, data[start:stop])
            data = rest
    message.MergeFromString(data.tobytes())


async def unpack(kind: type[_M], serialized: bytes | memoryview) -> Unpacked[_M]:
    """Raises InvalidRequest if it is no message of that kind."""
    if len(serialized) <= LOOP_BYTES:
        return Unpacked(kind, serialized)
    return await asyncio.to_thread(Unpacked, kind, serialized)
