"""Spreads copies over threads. Tenants take turns, and each one's gets go ahead of its puts."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from kvd.copy import drained
from kvd.copy.cpu.kernel import copy_rows
from kvd.copy.turns import Turns
from kvd.geometry.model import OPERATOR
from kvd.geometry.plan import COLUMNS, Move

# Between chunks a thread needs the GIL, so they start large. They shrink toward a job's end, so
# that the threads finish together.
_LARGEST_CHUNK = 16 << 20
_SMALLEST_CHUNK = 1 << 20

_Chunk = tuple[Move, int, int]  # steps of a move, from and to


class _CpuCopy:
    def __init__(
        self,
        moves: Sequence[Move],
        to_pool: bool,
        tenant: str,
        done: Callable[[Exception | None], None],
    ) -> None:
        self.tenant = tenant
        self.to_pool = to_pool
        self.done = done
        self.waiting: deque[_Chunk] = deque(
            (Move(plan, np.ascontiguousarray(slots), np.ascontiguousarray(pages)), 0, steps)
            for plan, slots, pages in moves
            if (steps := len(plan.rows) * len(slots))
        )
        self.size = sum(move.size for move in moves)  # of what is waiting
        self.running = 0
        self.error: Exception | None = None
        self.abandoned = False

    def abandon(self) -> None:
        self.abandoned = True

    def take(self, threads: int) -> _Chunk:
        move, start, stop = self.waiting.popleft()
        step_size = move.plan.size / len(move.plan.rows)
        size = min(max(self.size // (2 * threads), _SMALLEST_CHUNK), _LARGEST_CHUNK)
        end = min(start + max(int(size / step_size), 1), stop)
        if end < stop:
            self.waiting.appendleft((move, end, stop))
        self.size -= int((end - start) * step_size)
        self.running += 1
        return move, start, end


class _Line:
    """One tenant's copies that have chunks waiting."""

    def __init__(self) -> None:
        self.gets: deque[_CpuCopy] = deque()
        self.puts: deque[_CpuCopy] = deque()
        self.gets_wait = np.zeros(1, np.int64)  # while it is set, puts stop at their next step

    def __bool__(self) -> bool:
        return bool(self.gets or self.puts)


class CpuMover:
    """Copies between host addresses. `on_start` runs first in each thread."""

    dma_run = None

    def __init__(self, threads: int, on_start: Callable[[], None] = lambda: None) -> None:
        nothing = np.zeros((1, COLUMNS), np.int64)
        copy_rows(nothing, nothing[0], nothing, True, 0, 0, nothing[0])
        self._work = threading.Condition(threading.Lock())
        self._turns = Turns(_Line)
        self._busy_since: list[float | None] = [None] * threads
        for index in range(threads):
            threading.Thread(
                target=self._serve, args=(index, on_start), name=f"copy-{index}", daemon=True
            ).start()

    async def run(self, moves: Sequence[Move], to_pool: bool, tenant: str = OPERATOR) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def done(error: Exception | None) -> None:
            loop.call_soon_threadsafe(_settle, future, error)

        job = _CpuCopy(moves, to_pool, tenant, done)
        self._start(job)
        await drained(future, job.abandon)

    def submit(
        self, moves: Sequence[Move], to_pool: bool, tenant: str = OPERATOR
    ) -> "Future[None]":
        """As `run`, from any thread."""
        future: Future[None] = Future()
        self._start(_CpuCopy(moves, to_pool, tenant, lambda error: _settle(future, error)))
        return future

    def stuck_for(self) -> float:
        """Seconds for which the slowest thread has been in one chunk."""
        now = time.monotonic()
        return max((now - since for since in self._busy_since if since), default=0.0)

    def _start(self, job: _CpuCopy) -> None:
        if not job.waiting:
            return job.done(None)
        with self._work:
            line = self._turns.line_of(job.tenant)
            (line.puts if job.to_pool else line.gets).append(job)
            line.gets_wait[0] = len(line.gets)
            self._work.notify(-(-job.size // _SMALLEST_CHUNK))

    def _serve(self, index: int, on_start: Callable[[], None]) -> None:
        on_start()
        while True:
            line, job, (move, start, stop) = self._next()
            self._busy_since[index] = time.monotonic()
            reached = stop
            try:
                if not job.abandoned:
                    arrays = move.plan.rows, move.slots, move.pages
                    reached = copy_rows(*arrays, job.to_pool, start, stop, line.gets_wait)
            except Exception as error:
                job.error = error
            self._busy_since[index] = None
            if self._hand_back(line, job, (move, reached, stop)):
                job.done(job.error)

    def _next(self) -> tuple[_Line, _CpuCopy, _Chunk]:
        with self._work:
            while not (line := self._turns.next()):
                self._work.wait()
            queue = line.gets or line.puts
            job, before = queue[0], queue[0].size
            chunk = job.take(len(self._busy_since))
            self._turns.charge(job.tenant, before - job.size)
            if not job.waiting:
                queue.popleft()
                line.gets_wait[0] = len(line.gets)
            return line, job, chunk

    def _hand_back(self, line: _Line, job: _CpuCopy, rest: _Chunk) -> bool:
        """Queue what a put left undone when it gave way. Returns whether the job has ended."""
        with self._work:
            job.running -= 1
            if rest[1] < rest[2]:
                if not job.waiting:
                    line.puts.appendleft(job)
                job.waiting.appendleft(rest)
            return not job.running and not job.waiting


def _settle(future: "asyncio.Future[None] | Future[None]", error: Exception | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(None)
