"""Reads a PutRequest and writes a GetReply without copying their data, as protobuf would twice."""

import ctypes
import mmap

import numpy as np
from google.protobuf.message import DecodeError

from kvd.errors import InvalidRequest
from kvd.system.mapping import advise
from kvd.v1 import kvd_pb2 as pb

# The tags of field 1 as a number and as a message, and of field 2 as bytes.
_LOADED, _BLOCKS, _DATA = b"\x08", b"\x0a", b"\x12"
_HUGE_PAGE = 2 << 20


def parse_put(message: bytes) -> tuple[pb.Inline, memoryview]:
    """The blocks and the data of a serialized PutRequest."""
    try:
        if fields := _plain_fields(memoryview(message)):
            return pb.Inline.FromString(bytes(fields[_BLOCKS])), fields[_DATA]
        request = pb.PutRequest.FromString(message)
    except DecodeError:
        raise InvalidRequest("the message is no PutRequest; see kvd.proto") from None
    return request.blocks, memoryview(request.data)


def blank_reply(loaded: int, size: int) -> tuple[bytes, np.ndarray]:
    """A serialized GetReply with `size` zeros, and its data, to be written before it is sent.

    gRPC takes nothing but `bytes`. These are new, so nobody can see them change.
    """
    head = _LOADED + _varint(loaded) + _DATA + _varint(size)
    message = bytes(len(head) + size)
    address = np.frombuffer(message, np.uint8).ctypes.data
    if size > 2 * _HUGE_PAGE:
        advise(address + -address % _HUGE_PAGE, size - _HUGE_PAGE, mmap.MADV_HUGEPAGE)
    ctypes.memmove(address, head, len(head))
    return message, np.frombuffer(message, np.uint8, size, len(head))


def shorter_reply(loaded: int, data: np.ndarray) -> bytes:
    """A serialized GetReply with a copy of `data`. It copies without the GIL."""
    message, target = blank_reply(loaded, len(data))
    ctypes.memmove(target.ctypes.data, data.ctypes.data, len(data))
    return message


def _plain_fields(rest: memoryview) -> dict[bytes, memoryview] | None:
    """The fields by tag, if the message has each of the two fields once and nothing else."""
    fields = {}
    for _ in range(2):
        size = 0
        for place, byte in enumerate(rest[1:6]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                break
        else:
            return None
        end = place + 2 + size
        if end > len(rest):
            return None
        fields[bytes(rest[:1])], rest = rest[end - size : end], rest[end:]
    return fields if not rest and fields.keys() == {_BLOCKS, _DATA} else None


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
