"""Finds fields in a serialized message, with no GIL and no object for each.

It knows only the forms that encoders write. For all else it gives None, and protobuf must judge.
"""

import numpy as np

from kvd.system.native import compiled, i64

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


def lift(data: np.ndarray, number: int, most: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Where a field's values lie, as [value, (start, stop)], and the message without them.

    The field is one of bytes, a message or packed numbers, and stands `most` times at most.
    """
    places, rest = np.empty((min(len(data) // 2, most), 2), np.int32), np.empty_like(data)
    count, left = _lift(data, number, places, rest)
    rest.flags.writeable = False
    return (places[:count], rest[:left]) if count >= 0 else None


def numbers_in(data: np.ndarray, most: int) -> np.ndarray | None:
    """The values of a packed field of int64, if there are `most` at most."""
    numbers = np.empty(min(len(data), most), np.int64)
    return numbers[:count] if (count := _read_all(data, numbers)) >= 0 else None


@compiled
def _lift(data: np.ndarray, number: int, places: np.ndarray, rest: np.ndarray) -> tuple[int, int]:
    count, left, at = 0, 0, 0
    while at < len(data):
        tag, start = _varint(data, at, 4)
        kind, size, stop = tag & 7, 0, -1
        if start >= 0 and kind == _SIZED:
            size, start = _varint(data, start, 4)  # enough for less than 256 MiB
            stop = start + size
        elif start >= 0 and kind == _VARINT:
            stop = _varint(data, start, 10)[1]
        elif kind in (_FIXED32, _FIXED64):
            stop = start + (4 if kind == _FIXED32 else 8)
        if not 0 <= start <= stop <= len(data):
            return -1, 0
        if tag >> 3 != number:
            field, copy = data[at:stop], rest[left:]
            for i in range(len(field)):
                copy[i] = field[i]
            left += len(field)
        elif kind == _SIZED and count < len(places):
            places[count, 0], places[count, 1] = start, stop
            count += 1
        else:
            return -1, 0
        at = stop
    return count, left


@compiled
def _read_all(data: np.ndarray, numbers: np.ndarray) -> int:
    count, at = 0, 0
    while 0 <= at < len(data) and count < len(numbers):
        numbers[count], at = _varint(data, at, 10)
        count += 1
    return count if at == len(data) else -1


@compiled
def _varint(data: np.ndarray, at: int, most: int) -> tuple[int, int]:
    """A number of up to `most` bytes, and where it ends, or -1 if it does not."""
    value = i64(0)
    for i in range(min(most, len(data) - at)):
        byte = i64(data[at + i])
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, at + i + 1
    return 0, -1
