"""Queues a batch's steps on a device. Every call here needs the device's context to be current."""

import ctypes
import logging

import numpy as np

from kvd.copy.cuda import launch
from kvd.copy.cuda.routes import Buffers, Steps
from kvd.geometry.plan import Move
from kvd.system import libcuda
from kvd.system.libcuda import call, fetch

log = logging.getLogger(__name__)

# Without the flag, the driver may copy with a kernel, which would wait for the engine's.
_ATTRIBUTES = libcuda.CopyAttributes(
    srcAccessOrder=libcuda.ACCESS_IN_STREAM_ORDER, flags=libcuda.PREFER_OVERLAP_WITH_COMPUTE
)


def load_kernel(code: bytes) -> int:
    return fetch("cuModuleGetFunction", fetch("cuModuleLoadData", code), b"run_plan")


class Stage:
    """The buffers and events of one batch in flight. They last as long as the context."""

    def __init__(self, size: int, kernel: bool) -> None:
        # A kernel's table comes after the batch's bytes, on the host and on the device.
        self.size = size
        total = size + launch.TABLE_BYTES * kernel
        bounce = fetch("cuMemHostAlloc", total, 0)
        self.buffers = Buffers(fetch("cuMemAlloc_v2", total) if kernel else 0, bounce)
        flags = libcuda.EVENT_DISABLE_TIMING | libcuda.EVENT_BLOCKING_SYNC
        self.halfway, self.done = fetch("cuEventCreate", flags), fetch("cuEventCreate", flags)

    def wait(self) -> None:
        call("cuEventSynchronize", self.done)


class Streams:
    """One direction's: kernels have a stream of their own, so that they overlap the copies."""

    def __init__(self, device: int, to_pool: bool, kernel: int | None) -> None:
        self._to_pool, self._kernel = to_pool, kernel
        self._copies = fetch("cuStreamCreate", libcuda.STREAM_NON_BLOCKING)
        self._kernels = fetch("cuStreamCreate", libcuda.STREAM_NON_BLOCKING)
        # Where a device has addresses of its own for pinned memory, batches fault on the host's.
        self.batched = libcuda.has("cuMemcpyBatchAsync") and bool(
            fetch("cuDeviceGetAttribute", libcuda.TAKES_HOST_POINTERS, device)
        )

    def enqueue(self, steps: Steps, stage: Stage) -> None:
        """The device's steps. `stage.wait` returns when they have run."""
        last = self._copies
        if not steps.kernel:
            self._copy(steps.copies)
        elif self._to_pool:
            self._launch(steps.kernel, stage)
            _order(self._kernels, self._copies, stage.halfway)
            self._copy(steps.copies)
        else:
            self._copy(steps.copies)
            _order(self._copies, self._kernels, stage.halfway)
            self._launch(steps.kernel, stage)
            last = self._kernels
        call("cuEventRecord", stage.done, last)

    def drain(self) -> None:
        call("cuStreamSynchronize", self._copies)
        call("cuStreamSynchronize", self._kernels)

    def _copy(self, runs: np.ndarray) -> None:
        device, host, sizes = map(np.ascontiguousarray, runs.T)
        targets, sources = (host, device) if self._to_pool else (device, host)
        refusal = None
        if self.batched and len(sizes) > 1:
            try:
                return self._copy_batch(targets, sources, sizes)
            except libcuda.CudaError as error:
                if error.code not in (libcuda.NOT_SUPPORTED, libcuda.INVALID_VALUE):
                    raise
                refusal = error
        for run in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
            call("cuMemcpyAsync", *run, self._copies)
        if refusal:
            log.warning("this driver takes copies only one by one (%s); upgrade it", refusal)
            self.batched = False

    def _copy_batch(self, targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray) -> None:
        lists = (targets.ctypes.data, sources.ctypes.data, sizes.ctypes.data)
        # One set of attributes, which holds from entry 0 on.
        arguments = (*lists, len(sizes), _ATTRIBUTES, ctypes.c_size_t(0), 1)
        if libcuda.has("cuMemcpyBatchAsync_v2"):
            call("cuMemcpyBatchAsync_v2", *arguments, self._copies)
        else:
            call("cuMemcpyBatchAsync", *arguments, ctypes.c_size_t(), self._copies)

    def _launch(self, move: Move, stage: Stage) -> None:
        table, grid, numbers = launch.launch_of(move, self._to_pool)
        on_device, on_host = (address + stage.size for address in stage.buffers)
        ctypes.memmove(on_host, table.ctypes.data, table.nbytes)
        call("cuMemcpyAsync", on_device, on_host, table.nbytes, self._kernels)
        values = (ctypes.c_uint64 * launch.ARGUMENTS)(on_device, *numbers)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(values))(*range(first, first + 8 * len(values), 8))
        block = (32 * launch.WARPS, 1, 1)
        call("cuLaunchKernel", self._kernel, *grid, 1, *block, 0, self._kernels, pointers, None)


def _order(first: int, second: int, event: int) -> None:
    """Make what comes next on one stream wait for what is on another."""
    call("cuEventRecord", event, first)
    call("cuStreamWaitEvent", second, event, 0)
