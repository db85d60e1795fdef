"""The path on which the daemon copies to and from a worker's CUDA tensors."""

import os
from concurrent.futures import Future

import torch

from kvd import libcuda
from kvd.client.device import Device
from kvd.client.direct import Job
from kvd.client.link import Link
from kvd.client.ordered import Ordered
from kvd.client.tensors import Pages
from kvd.connection import Connection
from kvd.errors import InvalidRequest
from kvd.v1 import kvd_pb2 as pb

_PROBE_BYTES = 2048
# A dead daemon has at most two batches each way left on the device, a few milliseconds of work.
_GRACE_SECONDS = 0.25


class CudaPath:
    """Raises InvalidRequest if CUDA IPC is not to be had."""

    name = "cuda-ipc"

    def __init__(self, connection: Connection, pages: Pages, device: Device) -> None:
        self._connection = connection
        content = os.urandom(_PROBE_BYTES)
        # Kept, because every later daemon proves the path on it again.
        self._scratch = device.empty([2 * _PROBE_BYTES], torch.uint8)
        with device.own_stream():
            filled = bytearray(content + bytes(_PROBE_BYTES))
            self._scratch.copy_(torch.frombuffer(filled, dtype=torch.uint8))
        request = _exported(pages, self._scratch, device)
        request.probe.content = content
        self._link = Link(connection, request, [], _GRACE_SECONDS)
        try:
            with device.own_stream():
                if bytes(self._scratch.tolist()) != 2 * content:
                    raise InvalidRequest("the worker read other bytes than the daemon wrote")
        except BaseException:
            self._link.close()
            raise
        # A get is not held up by a put that waits for the model's stream.
        self._ordered = {to_pool: Ordered(device, self._send) for to_pool in (True, False)}

    def submit(self, job: Job) -> "Future[None]":
        self._connection.check_usable()
        return self._ordered[job.to_pool].submit(job)

    def close(self) -> None:
        for ordered in self._ordered.values():
            ordered.close()
        self._link.close()

    def _send(self, job: Job) -> "Future[None]":
        return self._link.send(job.message())


def _exported(pages: Pages, scratch: torch.Tensor, device: Device) -> pb.AttachRequest:
    """With raw handles: torch's own way of sharing needs a common /dev/shm."""
    starts: dict[int, int] = {}

    def locate(tensor: torch.Tensor) -> tuple[int, int]:
        start, _ = libcuda.allocation_of(tensor.data_ptr())
        return starts.setdefault(start, len(starts)), tensor.data_ptr() - start

    try:
        with device.driver() as number:
            request = pages.attach_request(locate)
            request.probe.memory, request.probe.offset = locate(scratch)
            uuid = libcuda.uuid_of(number)
            for start in starts:
                handle = libcuda.fetch("cuIpcGetMemHandle", start)
                request.memories.add(cuda=pb.CudaMemory(device=uuid, handle=handle))
    except libcuda.CudaError as error:
        raise InvalidRequest(
            f"the tensors have no CUDA IPC handle ({error}); allocate them without "
            "expandable_segments, the cudaMallocAsync backend or vLLM's sleep mode"
        ) from None
    return request
