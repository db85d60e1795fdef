"""Spreads copies over threads. Tenants take turns, and each one's gets go ahead of its puts."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from kvd.copy.cpu.chunks import Chunk, Chunks, Job
from kvd.copy.cpu.cores import Cores
from kvd.copy.cpu.crew import Crew
from kvd.copy.cpu.kernel import copy_rows
from kvd.copy.turns import Turns
from kvd.geometry.model import OPERATOR
from kvd.geometry.plan import COLUMNS, Move


class _Line:
    """One tenant's chunks that are waiting."""

    def __init__(self) -> None:
        self.gets, self.puts = Chunks(), Chunks()
        self.gets_wait = np.zeros(1, np.int64)  # while it is set, puts stop at their next step

    def __bool__(self) -> bool:
        return bool(self.gets or self.puts)


class _End(asyncio.Future[None]):
    """A job's end. A task that waits for it is cancelled only once it has come."""

    job: Job

    def cancel(self, msg: Any = None) -> bool:
        self.job.abandoned = True
        return False


class CpuMover:
    """Copies between host addresses. `on_start` runs first in each thread."""

    dma_run = None

    def __init__(self, threads: int, on_start: Callable[[], None] = lambda: None) -> None:
        nothing = np.zeros((1, COLUMNS), np.int64)
        copy_rows(nothing, nothing[0], nothing, True, 0, 0, nothing[0], 0)
        self._work = threading.Condition(threading.Lock())
        self._turns = Turns(_Line)
        self._busy_since: list[float | None] = [None] * threads
        self._cores = Cores(threads)
        self.crew = Crew(threads)
        for index in range(threads):
            threading.Thread(
                target=self._serve, args=(index, on_start), name=f"copy-{index}", daemon=True
            ).start()

    async def run(self, moves: Sequence[Move], to_pool: bool, tenant: str = OPERATOR) -> None:
        end = _End()

        def done(error: Exception | None) -> None:
            end.get_loop().call_soon_threadsafe(_settle, end, error)

        end.job = job = self._start(moves, to_pool, tenant, done)
        try:
            await end
        finally:
            del end.job  # or the two would wait for the garbage collector
        if job.abandoned:  # the cancel was taken back, but chunks have been skipped
            raise asyncio.CancelledError

    def submit(
        self, moves: Sequence[Move], to_pool: bool, tenant: str = OPERATOR
    ) -> "Future[None]":
        """As `run`, from any thread."""
        future: Future[None] = Future()
        self._start(moves, to_pool, tenant, lambda error: _settle(future, error))
        return future

    def suits_crew(self, size: int) -> bool:
        """Whether a put of this size may go to the `crew`, where it would overtake all others."""
        return not any(self._busy_since) and self.crew.has_room(size)

    def stuck_for(self) -> float:
        """Seconds for which the slowest thread has been in one chunk."""
        now, starts = time.monotonic(), [*self._busy_since, self.crew.busy_since]
        return max((now - since for since in starts if since), default=0.0)

    def _start(
        self,
        moves: Sequence[Move],
        to_pool: bool,
        tenant: str,
        done: Callable[[Exception | None], None],
    ) -> Job:
        job = Job(tenant, sum(move.size for move in moves), done)
        moves = [
            Move(plan, np.ascontiguousarray(slots), np.ascontiguousarray(pages))
            for plan, slots, pages in moves
            if len(plan.rows) and len(slots)
        ]
        if not moves:
            done(None)
            return job
        if not to_pool:
            self._cores.note_get(job.size)
        with self._work:
            line = self._turns.line_of(tenant)
            for move in moves:
                (line.puts.add if to_pool else line.gets.join)(job, move)
            line.gets_wait[0] = len(line.gets)
            # That one wakes the others, once this thread has left them its core.
            self._work.notify()
        return job

    def _serve(self, index: int, on_start: Callable[[], None]) -> None:
        on_start()
        self.crew.start_thread(index)
        while True:
            line, to_pool, chunk = self._next()
            self._busy_since[index] = time.monotonic()
            reached = chunk.stop
            try:
                self._cores.take(index)
                if not all(job.abandoned for job in chunk.jobs):
                    reached = self._copy(line, to_pool, chunk)
            except Exception as error:
                for job in chunk.jobs:
                    job.error = error
            self._cores.leave(index)
            self._busy_since[index] = None
            for job in self._hand_back(line, chunk, reached):
                job.done(job.error)

    def _next(self) -> tuple[_Line, bool, Chunk]:
        with self._work:
            while not (line := self._turns.next()):
                self._work.wait()
            to_pool = not line.gets
            # A put gives way to its own tenant's gets at any step.
            is_lone = to_pool and self._turns.tenants == 1
            chunk = (line.gets or line.puts).take(len(self._busy_since), is_lone)
            self._turns.charge(chunk.jobs[0].tenant, chunk.size)
            line.gets_wait[0] = len(line.gets)
            if waiting := self._turns.next():
                self._work.notify(waiting.gets.threads_wanted + waiting.puts.threads_wanted)
            return line, to_pool, chunk

    def _copy(self, line: _Line, to_pool: bool, chunk: Chunk) -> int:
        """Returns the step that is next."""
        jobs, (plan, slots, pages), start, stop = chunk
        offer_steps = self._cores.steps_between_offers(jobs[0].size, plan) if to_pool else 0
        started = time.monotonic()
        reached, lent = copy_rows(
            plan.rows, slots, pages, to_pool, start, stop, line.gets_wait, offer_steps
        )
        if offer_steps:
            self._cores.note_offers(lent / 1e9, time.monotonic() - started - lent / 1e9)
        return reached

    def _hand_back(self, line: _Line, chunk: Chunk, reached: int) -> list[Job]:
        """Queue what a put left undone when it gave way. Returns the jobs that have ended."""
        ended = []
        with self._work:
            if reached < chunk.stop:
                line.puts.put_back(chunk._replace(start=reached))
            for job in chunk.jobs:
                job.chunks -= 1
                if not job.chunks:
                    ended.append(job)
        return ended


def _settle(future: "asyncio.Future[None] | Future[None]", error: Exception | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(None)
