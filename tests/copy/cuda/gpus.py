"""What a test needs of a GPU, so that one body runs on the stand-ins and on a real one."""

import functools
import math
import os
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import torch

import kvd
from kvd.system import libcuda
from kvd.system.libcuda import call, fetch

GRANULE = 2 << 20


@contextmanager
def driver():
    with closing(libcuda.Context(libcuda.devices()[0])) as context, context.current():
        yield context.device


class Extensible:
    """A reservation whose allocations come and go at fixed addresses, as vLLM's cache's do."""

    def __init__(self, sizes, handle_types):
        self.sizes, self._handle_types, self._mapped = sizes, handle_types, []
        with driver():
            self.address = fetch("cuMemAddressReserve", sum(sizes), GRANULE, 0, 0)
        self.commit()

    def commit(self):
        with driver() as device:
            place, address = libcuda.Location(1, device), self.address
            for size in self.sizes:
                properties = libcuda.AllocationProperties(1, self._handle_types, place)
                handle = fetch("cuMemCreate", size, properties, 0)
                call("cuMemMap", address, size, 0, handle, 0)
                call("cuMemSetAccess", address, size, libcuda.Access(place, 3), 1)
                self._mapped.append((address, size, handle))
                address += size

    def release(self):
        with driver():
            while self._mapped:
                address, size, handle = self._mapped.pop()
                call("cuMemUnmap", address, size)
                call("cuMemRelease", handle)

    def free(self):
        self.release()
        with driver():
            call("cuMemAddressFree", self.address, sum(self.sizes))


class Gpu:
    """While it is there, the oracle's shared workers have their tensors on GPU 0."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self.reservations = monkeypatch, []

    def use(self, path):
        """New tensors, and `attach`, are to take this path."""
        is_vmm, attach = path == "cuda-vmm", kvd.Client.attach
        self._monkeypatch.setenv("KVD_STAGED", str(int(path == "staged")))
        self._monkeypatch.setattr(kvd, "shared_empty", self.vmm_empty if is_vmm else self.empty)

        @functools.wraps(attach)
        def attach_so(*arguments, **keywords):
            return attach(*arguments, **{"cuda_vmm": is_vmm} | keywords)

        self._monkeypatch.setattr(kvd.Client, "attach", attach_so)

    def vmm_empty(self, shape, *, dtype, handle_types=1):
        """It spans two allocations, whose edge lies within one of its pages."""
        size = math.prod(shape) * dtype.itemsize
        before = min(size // 2, GRANULE - 1536) // 16 * 16
        rest = -(-max(size - before, 1) // GRANULE) * GRANULE
        self.reservations.append(memory := Extensible([GRANULE, rest], handle_types))
        whole = self.wrap(memory.address, GRANULE + rest)
        return whole[GRANULE - before :][:size].view(dtype).view(tuple(shape))

    def close(self):
        self.synchronize()
        for memory in self.reservations:
            memory.free()


class RealGpu(Gpu):
    library, is_real = "", True

    def empty(self, shape, *, dtype):
        return torch.empty(shape, dtype=dtype, device="cuda")

    def wrap(self, address, size):
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    def has(self, tensor):
        return tensor.is_cuda

    def synchronize(self):
        torch.cuda.synchronize()

    def held(self, daemon):
        """Bytes of the device that are in use, to which the daemon's mappings add."""
        free, total = torch.cuda.mem_get_info()
        return total - free


class StandInGpu(Gpu):
    is_real = False

    def __init__(self, monkeypatch, late):
        super().__init__(monkeypatch)
        self.library, self.empty, self.wrap = late.library, late.device_empty, late.wrap
        self.has = late._has

    def synchronize(self):
        pass

    def held(self, daemon):
        """Bytes of workers' device memory that the daemon or this process has mapped."""
        sought = {daemon.process.pid: ["kvd-pages", "stand-in-vmm"], os.getpid(): ["stand-in-vmm"]}
        spans = [
            line.split()[0].split("-")
            for pid, names in sought.items()
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
            if any(name in line for name in names)
        ]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)


def gpu_descriptors(pid):
    """How many of a process's descriptors could keep device memory alive."""
    targets = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(fd))
    return sum("stand-in-vmm" in target or target == "/dev/nvidiactl" for target in targets)
