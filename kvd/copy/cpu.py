"""Spreads copies over threads, with gets ahead of puts."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from kvd.copy import drained
from kvd.copy.kernel import copy_rows
from kvd.geometry.plan import COLUMNS, Move

# A get waits for at most one chunk of a put. Much smaller ones would keep the threads in Python.
_CHUNK_BYTES = 2 << 20

_Chunk = tuple[Move, int, int]


class _Job:
    def __init__(
        self, moves: Sequence[Move], to_pool: bool, done: Callable[[Exception | None], None]
    ) -> None:
        self.to_pool = to_pool
        self.done = done
        self.chunks = deque(chunk for move in moves for chunk in _chunks(move))
        self.unfinished = len(self.chunks)
        self.error: Exception | None = None
        self.abandoned = False

    def abandon(self) -> None:
        self.abandoned = True


def _chunks(move: Move) -> Iterator[_Chunk]:
    rows = len(move.plan.rows)
    steps, size = rows * len(move.slots), max(_CHUNK_BYTES * rows // move.plan.size, 1)
    move = Move(move.plan, np.ascontiguousarray(move.slots), np.ascontiguousarray(move.pages))
    return ((move, start, min(start + size, steps)) for start in range(0, steps, size))


class CpuMover:
    """Copies between host addresses. `on_start` runs first in each thread."""

    def __init__(self, threads: int, on_start: Callable[[], None] = lambda: None) -> None:
        nothing = np.zeros((1, COLUMNS), np.int64)
        copy_rows(nothing, np.zeros(1, np.int64), np.zeros((1, 1), np.int64), True, 0, 0)
        self._work = threading.Condition(threading.Lock())
        self._gets: deque[_Job] = deque()
        self._puts: deque[_Job] = deque()
        self._busy_since: list[float | None] = [None] * threads
        for index in range(threads):
            threading.Thread(
                target=self._serve, args=(index, on_start), name=f"copy-{index}", daemon=True
            ).start()

    async def run(self, moves: Sequence[Move], to_pool: bool) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def done(error: Exception | None) -> None:
            loop.call_soon_threadsafe(_settle, future, error)

        job = _Job(moves, to_pool, done)
        self._start(job)
        await drained(future, job.abandon)

    def submit(self, moves: Sequence[Move], to_pool: bool) -> "Future[None]":
        """As `run`, from any thread."""
        future: Future[None] = Future()
        self._start(_Job(moves, to_pool, lambda error: _settle(future, error)))
        return future

    def stuck_for(self) -> float:
        """Seconds for which the slowest thread has been in one chunk."""
        now = time.monotonic()
        return max((now - since for since in self._busy_since if since), default=0.0)

    def _start(self, job: _Job) -> None:
        if not job.chunks:
            return job.done(None)
        with self._work:
            (self._puts if job.to_pool else self._gets).append(job)
            self._work.notify(len(job.chunks))

    def _serve(self, index: int, on_start: Callable[[], None]) -> None:
        on_start()
        while True:
            with self._work:
                while not (queue := self._gets or self._puts):
                    self._work.wait()
                job = queue[0]
                move, start, stop = job.chunks.popleft()
                if not job.chunks:
                    queue.popleft()
            self._busy_since[index] = time.monotonic()
            try:
                if not job.abandoned:
                    copy_rows(move.plan.rows, move.slots, move.pages, job.to_pool, start, stop)
            except Exception as error:
                job.error = error
            self._busy_since[index] = None
            with self._work:
                job.unfinished -= 1
                finished = not job.unfinished
            if finished:
                job.done(job.error)


def _settle(future: "asyncio.Future[None] | Future[None]", error: Exception | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(None)
