"""Pins the pool, so that DMA can reach it."""

import logging
import mmap
import threading
import time

from kvd.copy.cuda import metrics
from kvd.copy.cuda.routes import Pinned
from kvd.system import libcuda

log = logging.getLogger(__name__)

# The driver holds a lock for each, which stalls this process's other CUDA calls.
CHUNK_BYTES = 64 << 20
# Of a GPU's memory, the daemon takes none that would leave less than this.
LEAST_FREE = 256 << 20
_PAGE_TABLE_SHARE = 512  # an estimate: a GPU keeps 8 bytes for each pinned page of 4 KiB
_FULL_SECONDS = 1.0
_PAUSE_SECONDS = 0.001
_REPORT_SECONDS = 5.0


class Pinner:
    """Nothing waits for it: what is not `pinned` yet is reached through bounce buffers."""

    def __init__(self, address: int, size: int) -> None:
        self.pinned = Pinned(address, 0, CHUNK_BYTES)
        self._size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._contexts: list[libcuda.Context] = []
        self.device_bytes = self._size // _PAGE_TABLE_SHARE

    def start(self, context: libcuda.Context) -> None:
        """For each GPU. One pinning serves them all, and lasts as long as the first context."""
        self._contexts.append(context)
        if len(self._contexts) == 1:
            threading.Thread(target=self._run, args=(context,), name="pin", daemon=True).start()

    def _run(self, context: libcuda.Context) -> None:
        started = reported = time.monotonic()
        try:
            with context.current():
                while self.pinned.size < self._size:
                    self._wait_for_room()
                    self._pin_next()
                    time.sleep(_PAUSE_SECONDS)  # lets those who wait for the lock have it
                    if time.monotonic() - reported > _REPORT_SECONDS:
                        reported = time.monotonic()
                        log.info("pinning the pool: %d%%", 100 * self.pinned.size // self._size)
            free = self._least_free()
        except libcuda.CudaError as error:
            log.warning(
                "only %d of the pool's %d bytes are pinned (%s), so the CPU copies the rest; keep "
                "a pool_file off disks, and look for NVRM in the kernel's log",
                *(self.pinned.size, self._size, error),
            )
        else:
            took = time.monotonic() - started
            log.info("pinned the pool in %.1f s; the fullest GPU has %d MiB free", took, free >> 20)

    def _wait_for_room(self) -> None:
        """Each GPU pays for the pins with memory of its own, which an engine may need."""
        if (free := self._least_free()) < LEAST_FREE:
            log.warning(
                "pinning waits at %d of the pool's %d bytes, since a GPU has only %d MiB free, and "
                "the CPU copies the rest; leave more of each GPU free, or lower pool_size",
                *(self.pinned.size, self._size, free >> 20),
            )
            while self._least_free() < LEAST_FREE:
                time.sleep(_FULL_SECONDS)

    def _least_free(self) -> int:
        free = []
        for context in self._contexts:
            with context.current():
                free.append(libcuda.free_bytes())
        return min(free)

    def _pin_next(self) -> None:
        address, done, chunk = self.pinned
        size = min(chunk, self._size - done)
        libcuda.call("cuMemHostRegister_v2", address + done, size, libcuda.REGISTER_PORTABLE)
        self.pinned = Pinned(address, done + size, chunk)
        metrics.PINNED_BYTES.set(done + size)
