"""Opens a worker's memory. Everything here may block, so it runs off the event loop."""

import fcntl
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress

from kvd import mapping
from kvd.copy import Mover
from kvd.copy.cpu import CpuMover
from kvd.copy.cuda.settings import CudaSettings
from kvd.errors import InvalidRequest
from kvd.store.pool import Pool
from kvd.v1 import kvd_pb2 as pb

# The kernel holds the process's memory map locked for each step, which stalls other threads.
_STEP = 32 << 20


class SharedMemory:
    """A worker's memfd, mapped."""

    def __init__(self, fd: int) -> None:
        try:
            # A file that could shrink would turn a copy into SIGBUS. So could a hugetlb one.
            if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                raise OSError("it can shrink")
            if os.fstatvfs(fd).f_bsize != mmap.PAGESIZE:
                raise OSError("it is on hugetlbfs")
            self.size = os.fstat(fd).st_size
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
        start = 0
        with suppress(OSError):  # no data past `start`
            while True:
                start = os.lseek(fd, start, os.SEEK_DATA)
                end = min(os.lseek(fd, start, os.SEEK_HOLE), self.size)
                if end <= start:
                    return
                for step in range(start, end, _STEP):
                    size = min(_STEP, end - step)
                    mapping.advise(self.address + step, size, mapping.MADV_POPULATE_WRITE)
                start = end


class WorkerMemory:
    """All the memory of one attachment, and the mover that can reach it."""

    def __init__(self, request: pb.AttachRequest, fds: Sequence[int], cpu: CpuMover) -> None:
        self.parts: list[SharedMemory] = []
        self.mover: Mover = cpu
        self.path = "staged" if request.staged else "shared"
        try:
            for memory in request.memories:
                if memory.WhichOneof("kind") != "memfd" or memory.memfd >= len(fds):
                    raise InvalidRequest(
                        f"a memory is none of the {len(fds)} memfds that came on the side socket; "
                        "send them before Attach, or upgrade the daemon for another kind"
                    )
                self.parts.append(SharedMemory(fds[memory.memfd]))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self.parts:
            self.parts.pop().close()


class Memories:
    """Opens each kind of memory."""

    def __init__(self, settings: CudaSettings, pool: Pool, cpu: CpuMover) -> None:
        self._cpu = cpu

    def stuck_for(self) -> float:
        """Seconds for which the slowest copy has made no progress."""
        return self._cpu.stuck_for()

    def open(self, request: pb.AttachRequest, fds: Sequence[int]) -> WorkerMemory:
        return WorkerMemory(request, fds, self._cpu)
