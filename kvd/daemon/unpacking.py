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


class Unpacked(Generic[_M]):
    """A request. Take its keys, pages and data from here: `message` may lack them."""

    def __init__(self, kind: type[_M], serialized: bytes | memoryview) -> None:
        self._keys: tuple[np.ndarray, np.ndarray] | None = None  # bytes, and places in them
        self._pages: np.ndarray | None = None
        self._data: np.ndarray | None = None
        try:
            is_plain = len(serialized) <= _PLAIN_BYTES
            message = None if is_plain else self._lifted(kind, np.frombuffer(serialized, np.uint8))
            if message is None:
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

    def _lifted(self, kind: Any, data: np.ndarray) -> Any:
        """The message without its long fields, which are noted. None if its form is unusual."""
        fields, blocks = kind.DESCRIPTOR.fields_by_name, None
        for name, most in _LONG_FIELDS.items():
            if name not in fields:
                continue
            if (found := lift(data, fields[name].number, most)) is None:
                return None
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
                return None
            data = rest
        message = kind.FromString(data.tobytes())
        if blocks is not None:
            if (inner := self._lifted(type(message.blocks), blocks)) is None:
                return None
            message.blocks.CopyFrom(inner)
        return message


async def unpack(kind: type[_M], serialized: bytes | memoryview) -> Unpacked[_M]:
    """Raises InvalidRequest if it is no message of that kind."""
    if len(serialized) <= LOOP_BYTES:
        return Unpacked(kind, serialized)
    return await asyncio.to_thread(Unpacked, kind, serialized)
