"""The threads of one opening of a drive: reads ahead of writes, and a deadline for every job."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kvd.disk.drive.errors import DriveFailed

_SLOWEST = 8 << 20  # bytes a second, below which recomputing is faster by far


def settle(future: "Future[Any]", result: Any = None) -> None:
    """End a future with a result or an exception, unless it has ended or was cancelled."""
    with suppress(InvalidStateError):
        if isinstance(result, BaseException):
            future.set_exception(result)
        else:
            future.set_result(result)


@dataclass(eq=False)
class Job:
    """Work in `steps`, which may run at the same time. Cancelling its future skips the rest."""

    run: Callable[[int], None]
    result: Callable[[], Any] = lambda: None
    steps: int = 1
    size: int = 0  # bytes
    read: bool = False
    patience: int = 1  # deadlines that a step may take
    keep: Any = None  # memory that must live while the kernel may touch it
    future: "Future[Any]" = field(default_factory=Future)
    taken: int = 0
    running: int = 0
    due: float = 0.0


class Scheduler:
    """Runs jobs until `stop`. `on_error` hears of a step that raised, and must call `stop`."""

    def __init__(
        self, threads: int, deadline: float, on_error: Callable[[Exception], None]
    ) -> None:
        self._deadline, self._on_error = deadline, on_error
        self._lock = threading.Condition(threading.Lock())
        self._reads: deque[Job] = deque()
        self._writes: deque[Job] = deque()
        self._jobs: set[Job] = set()  # those that may still touch memory or a file
        self._fences: list[tuple[set[Job], Future[None]]] = []
        self._step_due: dict[int, float] = {}  # by thread
        self._writing, self._most_writing = 0, max(threads // 2, 1)
        self._error: DriveFailed | None = None
        for index in range(threads):
            threading.Thread(target=self._serve, args=(index,), name="drive", daemon=True).start()

    def submit(self, job: Job) -> "Future[Any]":
        with self._lock:
            if not (error := self._error) and job.steps:
                self._jobs.add(job)
                waits = max(other.patience for other in self._jobs) * self._deadline
                backlog = sum(other.size for other in self._jobs)
                job.due = time.monotonic() + waits + backlog / _SLOWEST
                (self._reads if job.read else self._writes).append(job)
                self._lock.notify(job.steps if job.read else min(job.steps, self._most_writing))
                return job.future
        settle(job.future, type(error)(*error.args) if error else job.result())
        return job.future

    def fence(self, writes: bool = False) -> "Future[None]":
        """Ends when the reads so far, and perhaps all other jobs, have left the threads."""
        future: Future[None] = Future()
        with self._lock:
            if jobs := {job for job in self._jobs if writes or job.read}:
                self._fences.append((jobs, future))
                return future
        future.set_result(None)
        return future

    def overdue(self) -> str | None:
        """Why the drive is too late to wait for, if it is."""
        now = time.monotonic()
        with self._lock:
            if any(due < now for due in self._step_due.values()):
                return "it does not answer; see the kernel's log"
            if any(job.due < now for job in self._jobs):
                return "it is too slow; see the kernel's log, and what else uses it"
        return None

    def postpone(self, seconds: float) -> None:
        """Move every deadline, since the process itself stood still."""
        with self._lock:
            self._step_due = {thread: due + seconds for thread, due in self._step_due.items()}
            for job in self._jobs:
                job.due += seconds

    def stop(self, error: DriveFailed) -> None:
        """Fail all jobs, now and from now on. Each thread ends after its current step."""
        with self._lock:
            self._error = error
            failed = list(self._jobs)
            self._reads.clear()
            self._writes.clear()
            lifted = [fence for job in failed if not job.running for fence in self._forget(job)]
            self._lock.notify_all()
        for job in failed:
            settle(job.future, type(error)(*error.args))
        for fence in lifted:
            settle(fence)

    def _serve(self, thread: int) -> None:
        while self._step(thread):
            pass

    def _step(self, thread: int) -> bool:
        with self._lock:
            while not self._error and not (queue := self._next_queue()):
                self._lock.wait()
            if self._error:
                return False
            job = queue[0]
            step, skip = job.taken, job.future.cancelled()
            job.taken = job.steps if skip else step + 1
            if job.taken == job.steps:
                queue.popleft()
            job.running += 1
            self._writing += not job.read
            self._step_due[thread] = time.monotonic() + job.patience * self._deadline
            if self._next_queue():
                self._lock.notify()
        try:
            if not skip:
                job.run(step)
        except Exception as error:
            self._on_error(error)
        with self._lock:
            del self._step_due[thread]
            job.running -= 1
            self._writing -= not job.read
            if job.running or (job.taken < job.steps and not self._error):
                return True
            lifted, stopped = self._forget(job), self._error
        if not stopped and not job.future.done():
            settle(job.future, job.result())
        for fence in lifted:
            settle(fence)
        return True

    def _next_queue(self) -> "deque[Job]":
        """Writes never take every thread. While reads wait they get one, so as not to starve."""
        most = 1 if self._reads else self._most_writing
        return self._writes if self._writes and self._writing < most else self._reads

    def _forget(self, job: Job) -> "list[Future[None]]":
        """Drop a job that has ended. Returns the fences that waited for nothing else."""
        self._jobs.discard(job)
        for jobs, _ in self._fences:
            jobs.discard(job)
        lifted = [future for jobs, future in self._fences if not jobs]
        self._fences = [fence for fence in self._fences if fence[0]]
        return lifted
