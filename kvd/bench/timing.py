"""Times rivals in turn, so that the machine's moods hit them alike."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

THREADS = min(len(os.sched_getaffinity(0)), 8)  # that copy, in kvd and in its rivals


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each, after one round of warming up. They run in the given order."""
    seconds = [[timed(work) for work in rivals.values()] for _ in range(rounds + 1)][1:]
    columns = zip(rivals, zip(*seconds, strict=True), strict=True)
    return {name: statistics.median(column) for name, column in columns}


class Memcpy:
    """libc's memcpy between two touched buffers, on huge pages where the host gives them."""

    def __init__(self, size: int, threads: int) -> None:
        self._buffers = np.ones(size, np.uint8), np.ones(size, np.uint8)
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)

    def single(self) -> None:
        self._copy(0, 1)

    def parallel(self) -> None:
        list(self._pool.map(self._copy, range(self._threads), [self._threads] * self._threads))

    def _copy(self, part: int, parts: int) -> None:
        size = len(self._buffers[0]) // parts
        to, source = (buffer.ctypes.data + part * size for buffer in self._buffers)
        ctypes.memmove(to, source, size)
