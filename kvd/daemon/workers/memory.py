"""Opens a worker's memory. Everything here may block, so it runs off the event loop."""

import fcntl
import logging
import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from kvd.copy import Mover
from kvd.copy.cpu.mover import CpuMover
from kvd.copy.cuda.ipc import DeviceMemory, Gpus, device_with
from kvd.copy.cuda.metrics import FALLBACK_WORKERS
from kvd.copy.cuda.mover import PROBE_BYTES, GpuMover
from kvd.copy.cuda.settings import CudaSettings
from kvd.daemon.workers.mappings import Mappings
from kvd.errors import InvalidRequest, Unavailable
from kvd.geometry import limits
from kvd.store import Pool
from kvd.system import mapping
from kvd.v1 import kvd_pb2 as pb

log = logging.getLogger(__name__)

# The kernel holds the process's memory map locked for each step, which stalls other threads.
_STEP = 32 << 20
_MAX_ALLOCATION = 1 << 48  # so that no sum of sizes wraps round
_SEE_THE_GPU = "give it that GPU, and under MIG that instance"
_LEAVE_ROOM = "leave it 1 GiB there, and keep the GPU in the default compute mode"


class SharedMemory:
    """A worker's memfd, mapped. `charge` is told its size first, and may refuse it."""

    def __init__(self, fd: int, charge: Callable[[int], None]) -> None:
        try:
            # A file that could shrink would turn a copy into SIGBUS. So could a hugetlb one.
            if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                raise OSError("it can shrink")
            if os.fstatvfs(fd).f_bsize != mmap.PAGESIZE:
                raise OSError("it is on hugetlbfs")
            self.size = os.fstat(fd).st_size
            charge(self.size)
            self.address = mapping.map_shared(fd, self.size)
        except OSError as error:
            raise InvalidRequest(
                f"a descriptor cannot be mapped ({error}); send a writable memfd that is sealed "
                "with F_SEAL_SHRINK"
            ) from None
        for advice in (mmap.MADV_DONTDUMP, mmap.MADV_DONTFORK):
            mapping.advise(self.address, self.size, advice)
        self._populate(fd)

    def close(self) -> None:
        for start in range(0, self.size, _STEP):
            mapping.advise(self.address + start, min(_STEP, self.size - start), mmap.MADV_DONTNEED)
        mapping.unmap(self.address, self.size)

    def _populate(self, fd: int) -> None:
        """Map the pages that exist, so that copies do not fault. Holes are not ours to pay for."""
        for start, end in mapping.written_parts(fd, self.size):
            for step in range(start, end, _STEP):
                size = min(_STEP, end - step)
                mapping.advise(self.address + step, size, mapping.MADV_POPULATE_WRITE)


class WorkerMemory:
    """All the memory of one attachment, and the mover that can reach it."""

    def __init__(self, mover: Mover, path: str) -> None:
        self.parts: list[SharedMemory | DeviceMemory] = []
        self.mover, self.path = mover, path
        self.fallback = False
        self.numa_node: int | None = None  # the closest to its GPU
        self.pinning, self.charges = ExitStack(), ExitStack()

    def close(self) -> None:
        self.pinning.close()
        if self.fallback:
            self.fallback = False
            FALLBACK_WORKERS.dec()
        while self.parts:
            self.parts.pop().close()
        self.charges.close()


class Memories:
    """Opens each kind of memory."""

    def __init__(self, settings: CudaSettings, pool: Pool, cpu: CpuMover) -> None:
        self._cpu = cpu
        self._gpus = Gpus(settings, pool.address, pool.capacity, cpu)
        self._mappings = Mappings()

    def stuck_for(self) -> float:
        """Seconds for which the slowest copy, or close of device memory, has made no progress."""
        return max(self._cpu.stuck_for(), self._gpus.stuck_for())

    def gpu_needs(self, uuid: bytes) -> pb.GpuNeedsReply:
        if len(uuid) != 16:
            raise InvalidRequest(f"the device has {len(uuid)} bytes; give a GPU's 16-byte UUID")
        try:
            fixed, pinning = self._gpus.needs(device_with(uuid))
        except Unavailable as error:
            raise _unusable(error, _SEE_THE_GPU) from None
        return pb.GpuNeedsReply(device_bytes=fixed, pinning_bytes=pinning)

    def open(
        self, request: pb.AttachRequest, fds: Sequence[int], worker: pb.StatusReply.Worker
    ) -> WorkerMemory:
        def charge(size: int) -> None:
            memory.charges.enter_context(self._mappings.charged(worker.tenant, size))

        memory = WorkerMemory(self._cpu, "staged" if request.staged else "shared")
        try:
            if any(listed.WhichOneof("kind") in ("cuda", "vmm") for listed in request.memories):
                self._open_cuda(request, fds, worker.uid, memory)
            else:
                _open_shared(request, fds, memory, charge)
        except BaseException:
            memory.close()
            raise
        if request.staged and request.fallback:
            log.warning("a CUDA worker is staged: %.500r", request.fallback)
            memory.fallback = True
            FALLBACK_WORKERS.inc()
        return memory

    def _open_cuda(
        self, request: pb.AttachRequest, fds: Sequence[int], uid: int, memory: WorkerMemory
    ) -> None:
        uuid, probe = _checked_gpu(request, len(fds)), request.probe
        is_vmm = request.memories[0].HasField("vmm")
        if len(probe.content) != PROBE_BYTES or probe.memory >= len(request.memories):
            raise InvalidRequest(
                f"CUDA memories need a probe; give {PROBE_BYTES} bytes in a listed memory"
            )
        starts, cure = [], _SEE_THE_GPU
        try:
            device = device_with(uuid)
            cure = _LEAVE_ROOM if is_vmm else _legacy_cure(uid)
            for listed in request.memories:
                exported = [(fds[one.fd], one.size) for one in listed.vmm.allocations]
                part = DeviceMemory(device, exported or listed.cuda.handle, self._gpus.closes)
                memory.parts.append(part)
                starts += part.starts
            scratch, cure = memory.parts[probe.memory], _LEAVE_ROOM
            if probe.offset + 2 * PROBE_BYTES > scratch.size:
                raise InvalidRequest("the probe ends past its memory; fix its offset")
            gpu = self._gpus.get(device)
            gpu.prove(scratch.address + probe.offset, probe.content)
        except Unavailable as error:
            self._gpus.check()
            raise _unusable(error, cure) from None
        budget = request.device_budget if request.HasField("device_budget") else None
        memory.pinning.enter_context(self._gpus.pinning_for(gpu, budget))
        memory.mover, memory.numa_node = GpuMover(gpu, starts), gpu.numa_node
        memory.path = "cuda-vmm" if is_vmm else "cuda-ipc"


def _checked_gpu(request: pb.AttachRequest, fd_count: int) -> bytes:
    """The UUID of the GPU that has all the memories."""
    memories = request.memories
    if memories[0].HasField("vmm"):
        count = sum(len(listed.vmm.allocations) for listed in memories)
        limits.at_most(count, limits.MAX_TENSORS, "allocations")
        uuids = {listed.vmm.device for listed in memories}
        whole = all(listed.vmm.allocations for listed in memories) and all(
            one.fd < fd_count and 0 < one.size < _MAX_ALLOCATION
            for listed in memories
            for one in listed.vmm.allocations
        )
    else:
        uuids = {listed.cuda.device for listed in memories}
        whole = all(len(listed.cuda.handle) == 64 for listed in memories)
    if not whole or len(uuids) > 1 or len(uuid := uuids.pop()) != 16:
        raise InvalidRequest(
            "the memories are not all CUDA allocations of one kind and one GPU; give each the "
            "same 16-byte UUID, and a 64-byte handle or the sizes of descriptors that were sent"
        )
    return uuid


def _legacy_cure(uid: int) -> str:
    if uid != os.geteuid():
        return (
            f"the worker is user {uid} and the daemon user {os.geteuid()}, so set cuda_vmm, or "
            "run both as one user"
        )
    return "set cuda_vmm, or in containers give the daemon the worker's IPC and PID namespaces"


def _unusable(cause: Unavailable, cure: str) -> InvalidRequest:
    return InvalidRequest(f"the daemon cannot use the worker's GPU memory ({cause}); {cure}")


def _open_shared(
    request: pb.AttachRequest,
    fds: Sequence[int],
    memory: WorkerMemory,
    charge: Callable[[int], None],
) -> None:
    for listed in request.memories:
        if listed.WhichOneof("kind") != "memfd" or listed.memfd >= len(fds):
            raise InvalidRequest(
                f"a memory is none of the {len(fds)} memfds that came on the fd socket; "
                "send them before Attach, or upgrade the daemon for another kind"
            )
        memory.parts.append(SharedMemory(fds[listed.memfd], charge))
