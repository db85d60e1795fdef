"""Pins the pool, so that DMA can reach it."""

import logging
import mmap
import threading
import time

from kvd import libcuda
from kvd.copy.cuda import metrics
from kvd.copy.cuda.routes import Pinned

log = logging.getLogger(__name__)

# The driver holds a lock for each, which stalls this process's other CUDA calls.
CHUNK_BYTES = 64 << 20
_PAUSE_SECONDS = 0.001
_REPORT_SECONDS = 5.0


class Pinner:
    """Nothing waits for it: what is not `pinned` yet is reached through bounce buffers."""

    def __init__(self, address: int, size: int) -> None:
        self.pinned = Pinned(address, 0, CHUNK_BYTES)
        self._size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._started = False

    def start(self, context: libcuda.Context) -> None:
        """Once, for all GPUs. The pins last as long as `context`."""
        if not self._started:
            self._started = True
            threading.Thread(target=self._run, args=(context,), name="pin", daemon=True).start()

    def _run(self, context: libcuda.Context) -> None:
        started = reported = time.monotonic()
        try:
            with context.current():
                while self.pinned.size < self._size:
                    self._pin_next()
                    time.sleep(_PAUSE_SECONDS)  # lets those who wait for the lock have it
                    if time.monotonic() - reported > _REPORT_SECONDS:
                        reported = time.monotonic()
                        log.info("pinning the pool: %d%%", 100 * self.pinned.size // self._size)
        except libcuda.CudaError as error:
            log.warning(
                "only %d of the pool's %d bytes are pinned (%s), so the CPU copies the rest; raise "
                "the memlock limit (LimitMEMLOCK=, ulimit -l), and keep a pool_file off disks",
                *(self.pinned.size, self._size, error),
            )
        else:
            log.info("pinned the pool in %.1f s", time.monotonic() - started)

    def _pin_next(self) -> None:
        address, done, chunk = self.pinned
        size = min(chunk, self._size - done)
        libcuda.call("cuMemHostRegister_v2", address + done, size, libcuda.REGISTER_PORTABLE)
        self.pinned = Pinned(address, done + size, chunk)
        metrics.PINNED_BYTES.set(done + size)
