"""A stand-in for torch's accelerator, on host memory. It is no GPU, and proves nothing about one.

Work on a stream runs as late as it may: only when someone waits for an event behind it.
"""

import ctypes
import math
import threading
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import torch

import kvd
from kvd.client.paths import choice, device
from kvd.client.shared import segment_of, shared_empty
from kvd.system import libcuda


class Stream:
    def __init__(self, *_):
        self.work, self.done, self.lock = deque(), 0, threading.Lock()
        self.queued = 0

    def add(self, work):
        self.work.append(work)
        self.queued += 1

    def run_until(self, position):
        while self.done < position:
            with self.lock, torch.inference_mode():
                if self.done < position:
                    self.work.popleft()()
                    self.done += 1


class LateTorch:
    """While it is installed, `kvd.shared_empty` makes tensors that kvd takes for a device's."""

    def __init__(self, monkeypatch, library, kind="cuda"):
        self.default_stream, self.capturing, self.exportable = Stream(), False, True
        self._local, self._tensors = threading.local(), {}
        self.library, self._library = str(library), ctypes.CDLL(str(library))
        self.free_bytes = self._library.stand_in_free_bytes
        self.vmm_objects = self._library.stand_in_vmm_objects
        self.free_bytes.restype = self.vmm_objects.restype = ctypes.c_long
        self._library.stand_in_adopt.argtypes = [*[ctypes.c_size_t] * 2, *[ctypes.c_int] * 2]
        self._devices = [SimpleNamespace(type=kind, index=index) for index in range(8)]
        self.gpu = 0  # where new tensors lie
        libcuda._function.cache_clear()
        monkeypatch.setattr(libcuda, "_library", lambda: self._library)
        monkeypatch.setattr(kvd, "shared_empty", self.device_empty)
        monkeypatch.setattr(device, "torch", self._namespace())
        monkeypatch.setattr(choice, "device_of", self._device_of)
        for owner, name in [
            (torch.Tensor, "copy_"),
            (torch.Tensor, "index_copy_"),
            (torch, "index_select"),
        ]:
            monkeypatch.setattr(owner, name, self._deferred(getattr(owner, name)))

    @property
    def stream(self):
        return getattr(self._local, "stream", self.default_stream)

    def set_stream(self, stream):
        self._local.stream = stream

    def device_empty(self, shape, *, dtype, gpu=None):
        gpu = self.gpu if gpu is None else gpu
        # Not at the start of its allocation, as is usual with torch's allocator.
        whole = shared_empty((512 + math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
        self._tensors[whole.data_ptr()] = whole, gpu
        if self.exportable:
            self._library.stand_in_adopt(*segment_of(whole), gpu)
        return whole[512:].view(dtype).view(tuple(shape))

    def wrap(self, address, size):
        """A device tensor over memory that the driver has mapped."""
        whole = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
        self._tensors[address] = whole, self.gpu
        return whole

    def close(self):
        for address in self._tensors:
            self._library.stand_in_adopt(address, 0, 0, 0)
        libcuda._function.cache_clear()

    def _has(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._tensors

    def _device_of(self, tensor):
        if self._has(tensor):
            _, gpu = self._tensors[tensor.untyped_storage().data_ptr()]
            return device.Device(self._devices[gpu])

    def _deferred(self, operation):
        def queue(*arguments, **keywords):
            there = [self._has(a) for a in arguments if isinstance(a, torch.Tensor)]
            stream = self.stream
            if not any(there) or stream is self.default_stream:
                return operation(*arguments, **keywords)
            stream.add(lambda: operation(*arguments, **keywords))
            if not all(there):
                assert operation.__name__ == "copy_", "tensors are on two devices"
                if not keywords.get("non_blocking"):
                    stream.run_until(stream.queued)

        return queue

    def _namespace(late):
        class Event:
            def __init__(self, device=None, *, blocking=False):
                pass

            def record(self):
                self.stream, self.position = late.stream, late.stream.queued

            def synchronize(self):
                self.stream.run_until(self.position)

        def empty(shape, *, dtype, device, pin_memory=False):
            if device == "cpu":
                return torch.zeros(shape, dtype=dtype)
            if not late._library.stand_in_take(ctypes.c_long(math.prod(shape) * dtype.itemsize)):
                raise torch.OutOfMemoryError
            return late.device_empty(shape, dtype=dtype, gpu=device.index)

        return SimpleNamespace(
            Stream=Stream,
            Event=Event,
            empty=empty,
            version=torch.version,
            OutOfMemoryError=torch.OutOfMemoryError,
            cuda=SimpleNamespace(
                Event=Event,
                is_current_stream_capturing=lambda: late.capturing,
                mem_get_info=lambda index: (late.free_bytes(), 80 << 30),
                memory_reserved=lambda index: 0,
                memory_allocated=lambda index: 0,
            ),
            accelerator=SimpleNamespace(
                device_index=nullcontext,
                current_stream=lambda index: late.stream,
                set_stream=late.set_stream,
            ),
        )
