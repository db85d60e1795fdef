"""Copies between one GPU and the pool."""

import asyncio
import logging
import time
from collections.abc import Sequence

import numpy as np

from kvd import libcuda
from kvd.copy import drained
from kvd.copy.cpu import CpuMover
from kvd.copy.cuda.cubin import cubin_for
from kvd.copy.cuda.lane import Job, Lane
from kvd.copy.cuda.pinning import Pinner
from kvd.copy.cuda.routes import BUFFER_BYTES, batches_of
from kvd.copy.cuda.streams import load_kernel
from kvd.errors import Unavailable
from kvd.geometry.plan import Move, Plan, nest

log = logging.getLogger(__name__)

PROBE_SIDE = 16  # a probe is a square of 8-byte words
PROBE_BYTES = 8 * PROBE_SIDE**2


class GpuMover:
    """It keeps the device's context until the daemon ends. `choice` is auto, dma or kernel."""

    def __init__(self, device: int, choice: str, cpu: CpuMover, pinner: Pinner) -> None:
        self._pinner = pinner
        self.context = libcuda.Context(device)
        try:
            with self.context.current():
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
            lane.start()

    async def run(self, moves: Sequence[Move], to_pool: bool) -> None:
        if moves:
            job = self._submit(moves, to_pool, self._choice)
            await drained(asyncio.wrap_future(job.future), job.abandon)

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
        expected = np.frombuffer(content, np.uint64).reshape(PROBE_SIDE, PROBE_SIDE).T
        host = np.zeros(expected.shape, np.uint64)

        def copy(half: int, to_pool: bool) -> None:
            loops = [(PROBE_SIDE, 8 * PROBE_SIDE, 8), (PROBE_SIDE, 8, 8 * PROBE_SIDE)]
            rows = np.array([[address, PROBE_BYTES, 0, 0, *nest(loops, 8, to_pool)]])
            move = Move(Plan(rows, PROBE_BYTES), np.array([host.ctypes.data]), np.array([[half]]))
            self._submit([move], to_pool, choice).future.result()

        copy(1, False)  # so that nothing is left of an earlier trip
        copy(0, True)
        copy(1, False)
        host[:] = 0
        copy(1, True)
        return np.array_equal(host, expected)

    def _submit(self, moves: Sequence[Move], to_pool: bool, choice: str) -> Job:
        pinned = self._pinner.pinned
        job = Job(batch for move in moves for batch in batches_of(move, to_pool, choice, pinned))
        self._lanes[to_pool].submit(job)
        return job


def _kernel_for(device: int) -> int | None:
    major, minor = (
        libcuda.fetch("cuDeviceGetAttribute", attribute, device)
        for attribute in (libcuda.CAPABILITY_MAJOR, libcuda.CAPABILITY_MINOR)
    )
    try:
        return load_kernel(cubin_for(10 * major + minor))
    except Unavailable as error:
        log.warning("there is no copy kernel, so short runs will be slow: %s", error)
        return None
