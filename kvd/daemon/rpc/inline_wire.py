"""Writes a GetReply without copying its data, as protobuf would twice."""

import ctypes
import mmap

import numpy as np

from kvd.protocol.wire import field_head
from kvd.system.mapping import advise
from kvd.v1 import kvd_pb2 as pb

_HUGE_PAGE = 2 << 20


def blank_reply(loaded: int, size: int) -> tuple[bytes, np.ndarray]:
    """A serialized GetReply with `size` zeros, and its data, to be written before it is sent.

    gRPC takes nothing but `bytes`. These are new, so nobody can see them change.
    """
    head = pb.GetReply(loaded=loaded).SerializeToString()
    head += field_head(pb.GetReply.DATA_FIELD_NUMBER, size)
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
