"""Opens workers' device memory. All of it may block, so it runs off the event loop."""

import logging
import threading
from contextlib import closing

from kvd import libcuda
from kvd.copy.cpu import CpuMover
from kvd.copy.cuda.mover import Gpu
from kvd.copy.cuda.pinning import Pinner
from kvd.copy.cuda.settings import CudaSettings
from kvd.copy.cuda.survey import name_of
from kvd.errors import Unavailable

log = logging.getLogger(__name__)


def device_with(uuid: bytes) -> int:
    """By UUID, since each process and container numbers its GPUs in its own way."""
    for device in libcuda.devices():
        if libcuda.uuid_of(device) == uuid:
            return device
    raise Unavailable(f"the daemon does not see {name_of(uuid)}")


class DeviceMemory:
    """A worker's allocation. Its size is the driver's word, not the worker's."""

    def __init__(self, device: int, handle: bytes) -> None:
        # Its own hold: if no handle opens, no context is left to take up device memory.
        self._context = libcuda.Context(device)
        self.address = 0
        try:
            with self._context.current():
                self.address = libcuda.fetch(
                    "cuIpcOpenMemHandle_v2",
                    libcuda.IpcHandle.from_buffer_copy(handle),
                    libcuda.IPC_LAZY_PEER_ACCESS,
                )
                start, size = libcuda.allocation_of(self.address)
            self.size = start + size - self.address
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """The device gets the memory back, if the worker has let go of it too."""
        with closing(self._context), self._context.current():
            if self.address:
                libcuda.call("cuIpcCloseMemHandle", self.address)


class Gpus:
    """The GPUs that workers have attached from. Until the first does, the driver is not loaded."""

    def __init__(
        self, settings: CudaSettings, pool_address: int, pool_size: int, cpu: CpuMover
    ) -> None:
        self._settings, self._cpu = settings, cpu
        self._pinner = Pinner(pool_address, pool_size)
        self._gpus: dict[int, Gpu] = {}
        self._lock = threading.Lock()

    def get(self, device: int) -> Gpu:
        with self._lock:
            if device not in self._gpus:
                self._gpus[device] = Gpu(device, self._settings, self._cpu, self._pinner)
                log.info("using %s", name_of(libcuda.uuid_of(device)))
                self._pinner.start(self._gpus[device].context)
            return self._gpus[device]

    def check(self) -> None:
        """End the daemon if a context is spoilt, as one can be while no copy runs."""
        for gpu in list(self._gpus.values()):
            gpu.check()

    def stuck_for(self) -> float:
        return max((gpu.stuck_for() for gpu in list(self._gpus.values())), default=0.0)
