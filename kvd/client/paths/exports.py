"""The two ways in which a worker describes its CUDA memory to the daemon.

Every call here needs the device's context to be current.
"""

import bisect
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch

from kvd.client.tensors import Pages
from kvd.errors import InvalidRequest
from kvd.geometry.limits import MAX_TENSORS
from kvd.system import libcuda, vmm
from kvd.v1 import kvd_pb2 as pb


class Export(NamedTuple):
    request: pb.AttachRequest
    fds: list[int]


def by_handles(pages: Pages, scratch: int, uuid: bytes) -> Export:
    """With legacy IPC's raw handles: torch's own way of sharing needs a common /dev/shm."""
    starts: dict[int, int] = {}

    def locate(address: int) -> tuple[int, int]:
        start, _ = libcuda.allocation_of(address)
        return starts.setdefault(start, len(starts)), address - start

    try:
        request = _request(pages, scratch, locate)
        for start in starts:
            handle = libcuda.fetch("cuIpcGetMemHandle", start)
            request.memories.add(cuda=pb.CudaMemory(device=uuid, handle=handle))
    except libcuda.CudaError as error:
        raise InvalidRequest(
            f"the tensors have no CUDA IPC handle ({error}); set cuda_vmm, or allocate them "
            "without expandable_segments, the cudaMallocAsync backend or vLLM's sleep mode"
        ) from None
    return Export(request, [])


def by_descriptors(pages: Pages, scratch: int, uuid: bytes, undo: ExitStack) -> Export:
    """Allocations that lie end to end make one memory. `undo` closes the descriptors."""
    memories: list[pb.Memory] = []
    starts: list[int] = []
    fds: list[int] = []
    end = 0
    try:
        spans = [(scratch, 1), *map(_span, pages.tensors)]
        for start, size in sorted(_allocations(spans).items()):
            if start != end:
                memories.append(pb.Memory(vmm=pb.VmmMemory(device=uuid)))
                starts.append(start)
            memories[-1].vmm.allocations.add(fd=len(fds), size=size)
            fds.append(vmm.export(start))
            undo.callback(os.close, fds[-1])
            end = start + size
    except libcuda.CudaError as error:
        raise InvalidRequest(
            f"the tensors have no file descriptor ({error}); allocate all of them for POSIX "
            "descriptors, which vLLM does not beside NIXL with an IMEX channel"
        ) from None

    def locate(address: int) -> tuple[int, int]:
        number = bisect.bisect_right(starts, address) - 1
        return number, address - starts[number]

    request = _request(pages, scratch, locate)
    request.memories.extend(memories)
    return Export(request, fds)


def _request(
    pages: Pages, scratch: int, locate: Callable[[int], tuple[int, int]]
) -> pb.AttachRequest:
    request = pages.attach_request(lambda tensor: locate(tensor.data_ptr()))
    request.probe.memory, request.probe.offset = locate(scratch)
    return request


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


def _allocations(spans: list[tuple[int, int]]) -> dict[int, int]:
    """The size of each allocation that the spans touch, by its start."""
    found: dict[int, int] = {}
    reached = 0
    for address, length in sorted(spans):
        while max(address, reached) < address + length:
            # Within a reservation, this gives the one allocation that is mapped at the address.
            start, size = libcuda.allocation_of(max(address, reached))
            found[start], reached = size, start + size
            if len(found) > MAX_TENSORS:
                raise InvalidRequest(
                    f"the tensors lie in over {MAX_TENSORS} allocations; make those larger"
                )
    return found
