"""Tensors in memory that the daemon can map."""

import ctypes
import fcntl
import math
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kvd.errors import InvalidRequest
from kvd.geometry.limits import whole_number
from kvd.system import mapping
from kvd.system.mapping import HUGE_PAGE

if TYPE_CHECKING:
    import torch


class Segment(NamedTuple):
    """A memfd, and where this process has mapped it."""

    address: int
    size: int
    fd: int

    def use_huge_pages(self) -> None:
        """Move what is written into huge pages, where the host can. Copies gain a tenth by it.

        Most hosts give shared memory none at a fault. What is not written stays without memory.
        """
        for start, end in mapping.written_parts(self.fd, self.size):
            self.collapse(start, end)

    def collapse(self, start: int, end: int) -> None:
        for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
            mapping.advise(self.address + page, HUGE_PAGE, mapping.MADV_COLLAPSE)


_segments: dict[int, Segment] = {}


def shared_empty(shape: int | Sequence[int], *, dtype: "torch.dtype") -> "torch.Tensor":
    """A CPU tensor that the daemon can map. Any view of it is as good."""
    import torch

    dimensions = shape if isinstance(shape, Sequence) else [shape]
    sizes = [whole_number("a dimension", size, 0, 1 << 48) for size in dimensions]
    if not isinstance(dtype, torch.dtype):
        raise InvalidRequest(f"dtype is {dtype!r}; give a torch dtype")
    size = math.prod(sizes) * dtype.itemsize
    if not size:
        return torch.empty(sizes, dtype=dtype, device="cpu")
    fd = os.memfd_create("kvd-pages", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        segment = Segment(mapping.map_shared(fd, size), size, fd)
    except BaseException:
        os.close(fd)
        raise
    _segments[segment.address] = segment
    # The tensor's storage keeps this object alive, through all its views.
    buffer = (ctypes.c_char * size).from_address(segment.address)
    weakref.finalize(buffer, _release, segment).atexit = False
    return torch.frombuffer(buffer, dtype=torch.uint8).view(dtype).view(sizes)


def shared_zeros(shape: int | Sequence[int], *, dtype: "torch.dtype") -> "torch.Tensor":
    """As `shared_empty`, with all its memory now. Huge pages are quicker made than moved to."""
    tensor = shared_empty(shape, dtype=dtype)
    if segment := segment_of(tensor):
        for page in range(0, segment.size, HUGE_PAGE):
            ctypes.memset(segment.address + page, 0, 1)  # only a part with a page can collapse
        segment.collapse(0, segment.size)
    return tensor.zero_()


def segment_of(tensor: "torch.Tensor") -> Segment | None:
    """The segment that holds a tensor, if it came from `shared_empty`."""
    if tensor.device.type != "cpu":
        return None
    if segment := _segments.get(tensor.untyped_storage().data_ptr()):
        return segment
    # A view that went through numpy has a storage of its own.
    inside = (s for s in list(_segments.values()) if 0 <= tensor.data_ptr() - s.address < s.size)
    return next(inside, None)


def _release(segment: Segment) -> None:
    del _segments[segment.address]
    mapping.unmap(segment.address, segment.size)
    os.close(segment.fd)
