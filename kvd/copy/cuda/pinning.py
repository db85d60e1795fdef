"""Pins the pool, so that DMA can reach it."""

import logging
import mmap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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


@dataclass
class _Share:
    """What the pins may take of one GPU's memory, and have taken."""

    context: libcuda.Context
    estimated: int  # when it joined, for what was pinned by then
    measured: int = 0  # since then. It also counts what others allocated during a pin.
    budget: int | None = None
    workers: int = 0

    def free(self) -> int:
        with self.context.current():
            return libcuda.free_bytes()


class Pinner:
    """Pins the pool on a thread. What is not `pinned` yet is reached through bounce buffers."""

    def __init__(self, address: int, size: int) -> None:
        self.pinned = Pinned(address, 0, CHUNK_BYTES)
        self._size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._shares: dict[libcuda.Context, _Share] = {}
        self._lock = threading.Lock()

    def device_bytes(self) -> tuple[int, int]:
        """An estimate of each GPU's page tables: for what is pinned, and for the rest."""
        done = self.pinned.size // _PAGE_TABLE_SHARE
        return done, self._size // _PAGE_TABLE_SHARE - done

    @contextmanager
    def serving(self, context: libcuda.Context, budget: int | None) -> Iterator[None]:
        """Spans a worker's attachment. `budget` bounds the page tables on its GPU from now on.

        One pinning serves all GPUs, and lasts as long as the first context.
        """
        with self._lock:
            is_first = not self._shares
            share = self._shares.setdefault(context, _Share(context, self.device_bytes()[0]))
            share.budget, share.workers = budget, share.workers + 1
        if is_first:
            threading.Thread(target=self._run, args=(context,), name="pin", daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                share.workers -= 1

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
            free = min(share.free() for share in list(self._shares.values()))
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
        while found := self._first_shortage():
            full, cause = found
            log.warning(
                "pinning waits at %d of the pool's %d bytes, and the CPU copies the rest: %s",
                *(self.pinned.size, self._size, cause),
            )
            # A worker that has left may be asleep, and will want its memory back.
            while self._shortage(full) or not full.workers:
                time.sleep(_FULL_SECONDS)

    def _first_shortage(self) -> tuple[_Share, str] | None:
        for share in list(self._shares.values()):
            if cause := self._shortage(share):
                return share, cause
        return None

    def _shortage(self, share: _Share) -> str | None:
        if (free := share.free()) < LEAST_FREE:
            return f"a GPU has only {free >> 20} MiB free; leave more free, or lower pool_size"
        # Each figure may be too high, so the lower one counts.
        taken = min(self.device_bytes()[0], share.estimated + share.measured)
        if share.budget is not None and taken > share.budget:
            return "an engine sized its cache before this daemon was there; restart the engine"
        return None

    def _pin_next(self) -> None:
        address, done, chunk = self.pinned
        size = min(chunk, self._size - done)
        before = [(share, share.free()) for share in list(self._shares.values())]
        libcuda.call("cuMemHostRegister_v2", address + done, size, libcuda.REGISTER_PORTABLE)
        for share, free in before:
            share.measured += max(free - share.free(), 0)
        self.pinned = Pinned(address, done + size, chunk)
        metrics.PINNED_BYTES.set(done + size)
