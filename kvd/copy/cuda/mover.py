"""Copies between one GPU and the pool."""

import asyncio
import logging
import time
from collections.abc import Sequence

import numpy as np

from kvd.copy import drained
from kvd.copy.cpu.mover import CpuMover
from kvd.copy.cuda.cubin import cubin_for, ptx_for
from kvd.copy.cuda.lane import GpuCopy, Lane
from kvd.copy.cuda.launch import TABLE_BYTES
from kvd.copy.cuda.pinning import LEAST_FREE, Pinner
from kvd.copy.cuda.routes import BUFFER_BYTES, Terms, batches_of, long_run, shortest_direct_run
from kvd.copy.cuda.settings import CudaSettings
from kvd.copy.cuda.streams import load_kernel
from kvd.errors import Unavailable
from kvd.geometry.model import OPERATOR
from kvd.geometry.plan import Move, Plan, nest
from kvd.system import libcuda

log = logging.getLogger(__name__)

_PROBE_SIDE = 16  # a probe is two squares of 4-byte words
PROBE_BYTES = 2 * 4 * _PROBE_SIDE**2


def buffer_bytes(settings: CudaSettings) -> int:
    """What a GPU's lanes take of its memory: two buffers each way, for the kernel."""
    return 0 if settings.cuda_mover == "dma" else 4 * (BUFFER_BYTES + TABLE_BYTES)


class Gpu:
    """One GPU's lanes and context, kept until the daemon ends."""

    def __init__(self, device: int, settings: CudaSettings, cpu: CpuMover, pinner: Pinner) -> None:
        self._pinner, choice = pinner, settings.cuda_mover
        self.numa_node = _numa_node_of(device)
        self.context = libcuda.Context(device)
        try:
            with self.context.current():
                if (free := libcuda.free_bytes()) < buffer_bytes(settings) + LEAST_FREE:
                    raise Unavailable(f"its context leaves only {free >> 20} MiB free")
                kernel = None if choice == "dma" else _kernel_for(device)
                self._lanes = {
                    to_pool: Lane(self.context, to_pool, kernel, cpu, BUFFER_BYTES)
                    for to_pool in (True, False)
                }
        except BaseException:
            self.context.close()
            raise
        self._choice = choice if kernel else "dma"
        for lane in self._lanes.values():
            lane.streams.batched &= settings.cuda_batches
            lane.start()

    def submit(
        self,
        moves: Sequence[Move],
        to_pool: bool,
        allocations: np.ndarray,
        choice: str = "",
        tenant: str = OPERATOR,
    ) -> GpuCopy:
        lane = self._lanes[to_pool]
        run = long_run(lane.streams.batched)
        terms = Terms(choice or self._choice, self._pinner.pinned, allocations, run)
        job = GpuCopy(
            (batch for move in moves for batch in batches_of(move, to_pool, terms)), tenant
        )
        lane.submit(job)
        return job

    @property
    def dma_run(self) -> int | None:
        run = shortest_direct_run(long_run(self._lanes[True].streams.batched))
        return None if self._choice == "kernel" else run

    def stuck_for(self) -> float:
        """Seconds for which the slower direction has been in one batch."""
        starts = [lane.busy_since for lane in self._lanes.values()]
        return max((time.monotonic() - since for since in starts if since), default=0.0)

    def check(self) -> None:
        """End the daemon if the context is spoilt."""
        self._lanes[True].check()

    def prove(self, address: int, content: bytes) -> None:
        """Read `content` at `address` and write it just behind, with each mover that may serve."""
        if not self._round_trip(address, content, "dma"):
            raise Unavailable("the daemon read other bytes than the worker wrote")
        if self._choice != "dma" and not self._round_trip(address, content, "kernel"):
            log.error("the copy kernel gives wrong bytes, so DMA serves alone; please report this")
            self._choice = "dma"
            self.prove(address, content)

    def _round_trip(self, address: int, content: bytes, choice: str) -> bool:
        """Two pages, transposed and out of order, so that it takes a permute and a batch."""
        page, side = PROBE_BYTES // 2, _PROBE_SIDE
        expected = np.frombuffer(content, np.uint32).reshape(2, side, side)[::-1].swapaxes(1, 2)
        host = np.zeros(expected.shape, np.uint32)
        slots = host.ctypes.data + np.array([0, page])

        def copy(pages: list[int], to_pool: bool) -> None:
            loops = nest([(side, 4 * side, 4), (side, 4, 4 * side)], 4, to_pool)
            plan = Plan(np.array([[address, page, 0, 0, *loops]]), page)
            move = Move(plan, slots, np.array(pages)[:, None])
            self.submit([move], to_pool, np.array([address]), choice).future.result()

        copy([3, 2], False)  # so that nothing is left of an earlier trip
        copy([1, 0], True)
        copy([3, 2], False)
        host[:] = 0
        copy([3, 2], True)
        return np.array_equal(host, expected)


class GpuMover:
    """Copies for one worker, whose allocations begin at `allocations`."""

    def __init__(self, gpu: Gpu, allocations: Sequence[int]) -> None:
        self._gpu, self._allocations = gpu, np.sort(allocations)

    @property
    def dma_run(self) -> int | None:
        return self._gpu.dma_run

    async def run(self, moves: Sequence[Move], to_pool: bool, tenant: str = OPERATOR) -> None:
        if moves:
            job = self._gpu.submit(moves, to_pool, self._allocations, tenant=tenant)
            await drained(asyncio.wrap_future(job.future), job.abandon)


def _numa_node_of(device: int) -> int | None:
    """The host's node that is closest to the GPU."""
    try:
        node = libcuda.fetch("cuDeviceGetAttribute", libcuda.HOST_NUMA_ID, device)
    except libcuda.CudaError:  # drivers before CUDA 12.2 do not say
        return None
    return node if node >= 0 else None


def _kernel_for(device: int) -> int | None:
    major, minor = (
        libcuda.fetch("cuDeviceGetAttribute", attribute, device)
        for attribute in (libcuda.CAPABILITY_MAJOR, libcuda.CAPABILITY_MINOR)
    )
    try:
        try:
            return load_kernel(cubin_for(10 * major + minor))
        except libcuda.CudaError as error:
            log.info("the driver refuses Triton's machine code (%s), so it is given PTX", error)
            return load_kernel(ptx_for(10 * major + minor))
    except Unavailable as error:
        log.warning("there is no copy kernel, so short runs will be slow: %s", error)
        return None
