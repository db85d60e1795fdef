"""Opens workers' device memory. All of it may block, so it runs off the event loop."""

import itertools
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from kvd.copy.cpu.mover import CpuMover
from kvd.copy.cuda.mover import Gpu, buffer_bytes
from kvd.copy.cuda.pinning import Pinner
from kvd.copy.cuda.settings import CudaSettings
from kvd.copy.cuda.survey import name_of
from kvd.errors import InvalidRequest, Unavailable
from kvd.system import libcuda, vmm

log = logging.getLogger(__name__)

_CONTEXT_BYTES = 640 << 20  # above the largest that docs/cuda.md cites


def device_with(uuid: bytes) -> int:
    """By UUID, since each process and container numbers its GPUs in its own way."""
    for device in libcuda.devices():
        if libcuda.uuid_of(device) == uuid:
            return device
    raise Unavailable(f"the daemon does not see {name_of(uuid)}")


class Closes:
    """Times the closes that are under way. A worker waits for each, so none may hang unseen."""

    def __init__(self) -> None:
        self._since: dict[int, float] = {}  # by thread

    @contextmanager
    def timed(self) -> Iterator[None]:
        self._since[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._since[threading.get_ident()]

    def stuck_for(self) -> float:
        return max((time.monotonic() - since for since in self._since.copy().values()), default=0.0)


class DeviceMemory:
    """A worker's memory, from a legacy handle or from pairs of descriptor and size.

    The driver vouches for its `size`, not the worker. `starts` has each allocation's address.
    """

    def __init__(
        self, device: int, exported: bytes | Sequence[tuple[int, int]], closes: Closes
    ) -> None:
        # Its own hold: if nothing opens, no context is left to take up device memory.
        self._context = libcuda.Context(device)
        self._closes, self._undo = closes, ExitStack()
        try:
            with self._context.current():
                if isinstance(exported, bytes):
                    self.address, sizes = self._open(exported)
                else:
                    self.address, sizes = self._map(exported)
        except BaseException:
            self.close()
            raise
        self.size = sum(sizes)
        self.starts = list(itertools.accumulate(sizes[:-1], initial=self.address))

    def close(self) -> None:
        """The device gets the memory back, if the worker has let go of it too."""
        with self._closes.timed(), closing(self._context), self._context.current():
            self._undo.close()

    def _open(self, handle: bytes) -> tuple[int, list[int]]:
        opaque = libcuda.IpcHandle.from_buffer_copy(handle)
        address = libcuda.fetch("cuIpcOpenMemHandle_v2", opaque, libcuda.IPC_LAZY_PEER_ACCESS)
        self._undo.callback(libcuda.call, "cuIpcCloseMemHandle", address)
        start, size = libcuda.allocation_of(address)
        return address, [start + size - address]

    def _map(self, allocations: Sequence[tuple[int, int]]) -> tuple[int, list[int]]:
        device, sizes = self._context.device, [size for _, size in allocations]
        granule = vmm.granularity(device)
        if any(size % granule for size in sizes):
            raise InvalidRequest(f"a size is no multiple of {granule}; give whole allocations")
        return vmm.map_exported(device, allocations, self._undo), sizes


class Gpus:
    """The GPUs that workers have attached from. Until the first does, the driver is not loaded."""

    def __init__(
        self, settings: CudaSettings, pool_address: int, pool_size: int, cpu: CpuMover
    ) -> None:
        self._settings, self._cpu = settings, cpu
        self._fixed_bytes = _CONTEXT_BYTES + buffer_bytes(settings)
        self._pinner = Pinner(pool_address, pool_size)
        self._gpus: dict[int, Gpu] = {}
        self._lock = threading.Lock()
        self.closes = Closes()

    def needs(self, device: int) -> tuple[int, int]:
        """The device memory that serving a GPU may yet take: at once, and by pinning."""
        pinned, rest = self._pinner.device_bytes()
        return 0 if device in self._gpus else self._fixed_bytes + pinned, rest

    def pinning_for(self, gpu: Gpu, budget: int | None) -> AbstractContextManager[None]:
        """Spans a worker's attachment. `budget` is the most that the daemon may have of its GPU."""
        rest = None if budget is None else budget - self._fixed_bytes
        return self._pinner.serving(gpu.context, rest)

    def get(self, device: int) -> Gpu:
        with self._lock:
            if device not in self._gpus:
                self._gpus[device] = Gpu(device, self._settings, self._cpu, self._pinner)
                log.info("using %s", name_of(libcuda.uuid_of(device)))
            return self._gpus[device]

    def check(self) -> None:
        """End the daemon if a context is spoilt, as one can be while no copy runs."""
        for gpu in list(self._gpus.values()):
            gpu.check()

    def stuck_for(self) -> float:
        copies = [gpu.stuck_for() for gpu in list(self._gpus.values())]
        return max([self.closes.stuck_for(), *copies])
