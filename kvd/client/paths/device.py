"""All that the client asks of an accelerator's streams."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch

from kvd.errors import InvalidRequest, Unavailable
from kvd.system import libcuda


class Device:
    """One device, with a stream of kvd's own. Nothing here waits for any other stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device)
        # ROCm calls its devices "cuda" too.
        self.is_nvidia = device.type == "cuda" and not torch.version.hip

    def mark(self) -> Any:
        """An event behind the work that is queued on this thread's current stream."""
        event: Any
        with torch.accelerator.device_index(self._device.index):
            if self._device.type != "cuda":
                event = torch.Event(self._device)
            elif torch.cuda.is_current_stream_capturing():
                raise InvalidRequest("a graph cannot capture a put or a get; call it outside")
            else:
                # Whoever waits for it sleeps. torch.Event ignores that flag, and spins.
                event = torch.cuda.Event(blocking=True)
            event.record()
        return event

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        # `with stream` would leave a new thread on device 0, and make a context there.
        with torch.accelerator.device_index(self._device.index):
            before = torch.accelerator.current_stream(self._device.index)
            torch.accelerator.set_stream(self._stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(before)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """For use on the own stream: memory from another's pool may still be in use there."""
        try:
            with self.own_stream():
                return torch.empty(shape, dtype=dtype, device=self._device)
        except torch.OutOfMemoryError:
            raise Unavailable("the device is out of memory; leave some of it free") from None

    def room(self) -> int:
        """The bytes that torch could still hand out. Only CUDA and ROCm are sure to tell."""
        if self._device.type != "cuda":
            return sys.maxsize
        index = self._device.index
        idle = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
        return torch.cuda.mem_get_info(index)[0] + idle

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self.own_stream():
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def uuid(self) -> bytes:
        return libcuda.uuid_of(libcuda.devices()[self._device.index])

    @contextmanager
    def driver(self) -> Iterator[int]:
        """Make torch's context current for calls of NVIDIA's driver. Gives the driver's device."""
        device = libcuda.devices()[self._device.index]
        with closing(libcuda.Context(device)) as context, context.current():
            yield device


def device_of(tensor: torch.Tensor) -> Device | None:
    return None if tensor.is_cpu else Device(tensor.device)
