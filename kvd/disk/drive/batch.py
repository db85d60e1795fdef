"""Batches of rows, each a range of memory and its place in a file, and how they are cut up."""

import mmap
import threading
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from kvd.disk.drive import kernel
from kvd.disk.drive.kernel import ADDRESS, ALIGN, CHECKSUM, OFFSET, READ_GAP, SEED, SIZE

CHUNK = (4 << 20) - (32 << 10)
"""What a thread moves at a time. It needs the GIL once for each chunk.

A chunk may pass this by a row, and Linux splits a request of over 4 MiB.
"""

_ROW_COST = 128 << 10  # a call costs about as much as this many bytes
_KEPT_BOUNCE = 4 * CHUNK
_per_thread = threading.local()


def aligned(size: int) -> np.ndarray:
    """Zeroed bytes that can be read and written without a bounce."""
    return np.frombuffer(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE), np.uint8)[:size]


def checksum(buffer: Any, seed: int = 0) -> int:
    """The 64-bit XXH3 of a contiguous buffer, as reads and writes give it."""
    return xxhash.xxh3_64_intdigest(buffer, int(seed))


def checksums(addresses: ArrayLike, sizes: ArrayLike, seeds: ArrayLike) -> np.ndarray:
    """The checksum of each range of memory."""
    rows = make_rows(0, addresses, sizes, seeds)
    kernel.hash_rows(kernel.FUNCTIONS, rows)
    return checksums_of(rows)


def checksums_of(rows: np.ndarray) -> np.ndarray:
    return rows[:, CHECKSUM].astype(np.uint64)


def make_rows(
    offsets: ArrayLike, addresses: ArrayLike, sizes: ArrayLike, seeds: ArrayLike
) -> np.ndarray:
    rows = np.zeros((np.broadcast(offsets, addresses, sizes, seeds).size, 5), np.int64)
    rows[:, OFFSET], rows[:, ADDRESS], rows[:, SIZE] = offsets, addresses, sizes
    rows[:, SEED] = np.asarray(seeds).astype(np.int64)
    return rows


def check_rows(rows: np.ndarray, file_size: int, write: bool) -> None:
    offsets, ends = rows[:, OFFSET], rows[:, OFFSET] + rows[:, SIZE]
    if (offsets < 0).any() or (ends < offsets).any():
        raise ValueError("a row has a negative offset or size")
    if write:
        if (ends > file_size // ALIGN * ALIGN).any():
            raise ValueError(f"a write passes the end of a file of {file_size} bytes")
        if ((offsets % ALIGN != 0) & (offsets != np.append(0, ends[:-1]))).any():
            raise ValueError(f"a write must start at a multiple of {ALIGN}, or follow the last row")


def chunk_bounds(rows: np.ndarray, write: bool) -> np.ndarray:
    """The first row of each chunk, and the number of rows. Writes that share a page stay in one."""
    if not len(rows):
        return np.zeros(1, np.int64)
    costs = rows[:, SIZE].copy()
    gaps = rows[1:, OFFSET] - rows[:-1, OFFSET] - costs[:-1]
    ends_call = (gaps < 0) | (gaps >= ALIGN + (0 if write else READ_GAP))
    np.maximum(costs[:-1], _ROW_COST, out=costs[:-1], where=ends_call)
    costs[:-1] += np.where(ends_call, 0, gaps)
    before = np.cumsum(costs) - costs
    # A small batch is cut finer, so that it too keeps several requests on the drive.
    step = min(max(int(costs.sum()) // 8, CHUNK // 8), CHUNK)
    starts = np.flatnonzero(rows[:, OFFSET] % ALIGN == 0) if write else np.arange(len(rows))
    return np.append(starts[np.diff(before[starts] // step, prepend=-1) > 0], len(rows))


def move(
    fd: int, rows: np.ndarray, write: bool, memory: int, sector: int, hashed: bool = True
) -> int:
    """Move and hash one chunk on this thread. Returns 0 or an errno."""
    size = sum(rows[:, SIZE].tolist()) + (len(rows) + 1) * (max(ALIGN, sector) + READ_GAP)
    if size > _KEPT_BOUNCE:
        bounce = aligned(size)
    elif (bounce := getattr(_per_thread, "bounce", None)) is None:  # type: ignore[assignment]
        bounce = _per_thread.bounce = aligned(_KEPT_BOUNCE)
    vectors = np.empty((2 * len(rows) + 1, 2), np.int64)
    address = bounce.ctypes.data
    functions = kernel.FUNCTIONS if hashed else kernel.WITHOUT_HASH
    return kernel.move_rows(functions, fd, rows, write, memory, sector, address, vectors)


def warm_up() -> None:
    """Compile the loop, or load it, so that no deadline counts that time."""
    move(-1, make_rows([], [], [], []), False, ALIGN, ALIGN)
