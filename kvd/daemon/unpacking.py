"""A message's keys and pages as arrays, without a long pause of the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvd.geometry import limits
from kvd.store import pack_keys

_KEYS_A_TURN, _PAGES_A_TURN = 1 << 13, 1 << 15
_HASH_BYTES = 32


async def keys_of(message: Any) -> np.ndarray:
    """The packed keys of any message that has `keys`."""
    limits.at_most(len(message.keys), limits.MAX_KEYS, "keys")
    if 256 < len(message.keys) <= _KEYS_A_TURN and (keys := _hashes_of(message)) is not None:
        return keys
    return await _in_turns(message.keys, _KEYS_A_TURN, pack_keys)


async def pages_of(message: Any) -> np.ndarray:
    limits.at_most(len(message.pages), limits.MAX_PAGES, "pages")
    return await _in_turns(message.pages, _PAGES_A_TURN, lambda part: np.array(part, np.int64))


async def _in_turns(
    items: Sequence[Any], step: int, convert: Callable[[Sequence[Any]], np.ndarray]
) -> np.ndarray:
    array = convert(items[:step])
    if len(items) > step:
        array, first = np.empty((len(items), *array.shape[1:]), array.dtype), array
        array[:step] = first
        for start in range(step, len(items), step):
            await asyncio.sleep(0)
            array[start : start + step] = convert(items[start : start + step])
    return array


def _hashes_of(message: Any) -> np.ndarray | None:
    """The packed keys if all have 32 bytes, read from the wire's form, with no object for each."""
    alone = type(message)()
    alone.CopyFrom(message)
    alone.DiscardUnknownFields()
    for field, _ in alone.ListFields():
        if field.name != "keys":
            alone.ClearField(field.name)
    # A key is a tag, its size and its bytes. Each right size says where the next key begins.
    data, stride = np.frombuffer(alone.SerializeToString(), np.uint8), 2 + _HASH_BYTES
    if len(data) != stride * len(alone.keys) or (data[1::stride] != _HASH_BYTES).any():
        return None
    packed = np.full((len(alone.keys), 5), _HASH_BYTES, np.uint64)
    packed[:, :4] = np.ndarray((len(packed), 4), "<u8", data, 2, (stride, 8))
    return packed
