"""Writes a GetReply without copying its data, as protobuf would twice."""

import ctypes

import numpy as np

from kvd.daemon.rpc.buffers import new_buffer

_LOADED, _DATA = b"\x08", b"\x12"  # the tags of field 1 as a number, and of field 2 as bytes


def blank_reply(loaded: int, size: int) -> tuple[memoryview, np.ndarray]:
    """A serialized GetReply with `size` zeros, and its data, to be written before it is sent."""
    head = _LOADED + _varint(loaded) + _DATA + _varint(size)
    message = new_buffer(len(head) + size, zeros=True)
    message[: len(head)] = head
    return message, np.frombuffer(message, np.uint8, size, len(head))


def shorter_reply(loaded: int, data: np.ndarray) -> memoryview:
    """A serialized GetReply with a copy of `data`. It copies without the GIL."""
    message, target = blank_reply(loaded, len(data))
    ctypes.memmove(target.ctypes.data, data.ctypes.data, len(data))
    return message


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
