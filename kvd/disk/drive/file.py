"""A preallocated file, read and written in batches."""

import errno
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kvd.disk.drive import batch
from kvd.disk.drive.folder import Folder, OpenFile
from kvd.disk.drive.kernel import ALIGN, END_OF_FILE, SIZE
from kvd.disk.drive.scheduler import Job, Scheduler

PATIENCE = 6
"""The deadlines that a sync or a resize may take: it can wait for the whole file system."""

# A bad sector, a file system's own checksum, or the file's end. They cost only the rows hit.
_UNREADABLE = errno.EIO, errno.EILSEQ, errno.EBADMSG, END_OF_FILE


@dataclass
class Traffic:
    """The bytes of the batches that have ended, without padding."""

    read: int = 0
    written: int = 0


class File:
    """One file of an open drive. After the drive's next fault, every call fails.

    Calls return at once, from any thread. Their futures fail only with DriveFailed.
    Batches are not ordered: wait for one before starting another that depends on it.
    """

    def __init__(
        self, file: OpenFile, folder: Folder, scheduler: Scheduler, traffic: Traffic
    ) -> None:
        self._file, self._folder, self._scheduler, self._traffic = file, folder, scheduler, traffic

    @property
    def size(self) -> int:
        return self._file.size

    def resize(self, size: int) -> "Future[None]":
        """Grow or shrink the file, durably, and allocate all of it. New bytes are zeros."""
        if size < 0 or size % ALIGN:
            raise ValueError(f"a file's size must be a multiple of {ALIGN}, not {size}")
        return self._scheduler.submit(Job(lambda _: self._file.resize(size), patience=PATIENCE))

    def read(
        self,
        offsets: ArrayLike,
        addresses: ArrayLike,
        sizes: ArrayLike,
        seeds: ArrayLike = 0,
        keep: Any = None,
    ) -> "Future[np.ndarray]":
        """Read ranges into memory, and give each one's seeded checksum, or 0 if it is unreadable.

        If the future fails or is cancelled, bytes may still land until the drive's `fence`.
        `keep` is held until then.
        """
        rows = batch.make_rows(offsets, addresses, sizes, seeds)
        return self._submit(rows, False, keep, lambda: batch.checksums_of(rows), _UNREADABLE)

    def write(
        self,
        offsets: ArrayLike,
        addresses: ArrayLike,
        sizes: ArrayLike,
        seeds: ArrayLike = 0,
        keep: Any = None,
        hashed: bool = True,
    ) -> "Future[np.ndarray]":
        """Write ranges of memory, and give each one's seeded checksum, or 0 if not `hashed`.

        Each starts at a multiple of ALIGN, or where the one before it ends. Zeros fill the rest of
        a page. `keep` is held for as long as the kernel may read.
        """
        rows = batch.make_rows(offsets, addresses, sizes, seeds)
        return self._submit(rows, True, keep, lambda: batch.checksums_of(rows), hashed=hashed)

    def read_bytes(self, offset: int, size: int) -> "Future[np.ndarray]":
        """Read a range into a new array. If any of it is unreadable, the drive fails."""
        array = batch.aligned(size)
        return self._submit(_rows_of(array, offset), False, array, lambda: array, hashed=False)

    def write_bytes(self, offset: int, buffer: Any) -> "Future[None]":
        """Write a contiguous buffer, which must not change meanwhile."""
        array = np.frombuffer(buffer, np.uint8)
        return self._submit(_rows_of(array, offset), True, array, lambda: None, hashed=False)

    def sync(self) -> "Future[None]":
        """Make the writes that have ended survive a power cut."""

        def run(_: int) -> None:
            os.fdatasync(self._file.fd)
            self._folder.check()  # a deleted file syncs without complaint

        return self._scheduler.submit(Job(run, patience=PATIENCE))

    def _submit(
        self,
        rows: np.ndarray,
        write: bool,
        keep: Any,
        result: Callable[[], Any],
        tolerated: tuple[int, ...] = (),
        hashed: bool = True,
    ) -> "Future[Any]":
        file = self._file
        batch.check_rows(rows, file.size, write)
        bounds, size = batch.chunk_bounds(rows, write), int(rows[:, SIZE].sum())

        def run(step: int) -> None:
            chunk = rows[bounds[step] : bounds[step + 1]]
            code = batch.move(file.fd, chunk, write, file.memory, file.sector, hashed)
            if code and code not in tolerated:
                self._folder.check()
                raise OSError(code, os.strerror(code))

        def finish() -> Any:
            if write:
                self._traffic.written += size
            else:
                self._traffic.read += size
            return result()

        return self._scheduler.submit(Job(run, finish, len(bounds) - 1, size, not write, keep=keep))


def _rows_of(array: np.ndarray, offset: int) -> np.ndarray:
    starts = np.arange(0, len(array), batch.CHUNK)
    sizes = np.minimum(len(array) - starts, batch.CHUNK)
    return batch.make_rows(offset + starts, array.ctypes.data + starts, sizes, 0)
