"""The thread that runs one direction's copies for one GPU, two batches at a time.

Tenants take turns, batch by batch.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple, NoReturn

from kvd.copy.cpu.mover import CpuMover
from kvd.copy.cuda import metrics
from kvd.copy.cuda.routes import Batch, Steps
from kvd.copy.cuda.streams import Stage, Streams
from kvd.copy.turns import Turns
from kvd.errors import Unavailable
from kvd.geometry.model import OPERATOR
from kvd.geometry.plan import Move
from kvd.system.libcuda import Context, CudaError
from kvd.system.process import exit_now

log = logging.getLogger(__name__)


def end_daemon() -> NoReturn:
    """Only a new process gets a new context. Copies may be on their way, so nothing is answered."""
    log.critical("a CUDA context is spoilt; ending, so as to be restarted", exc_info=True)
    exit_now(1)


class GpuCopy:
    """`future` ends only when none of the batches can touch memory any more."""

    def __init__(self, batches: Iterator[Batch], tenant: str = OPERATOR) -> None:
        self.tenant = tenant
        self.batches = batches
        self.future: Future[None] = Future()
        self.error: Exception | None = None
        self.abandoned = False
        self.holds = 1  # one for each batch in flight, and one until the last has started

    def abandon(self) -> None:
        self.abandoned = True

    def release(self) -> None:
        self.holds -= 1
        if self.holds:
            return
        if self.error:
            self.future.set_exception(self.error)
        else:
            self.future.set_result(None)


class _Flight(NamedTuple):
    job: GpuCopy
    batch: Batch
    steps: Steps
    stage: Stage


class Lane:
    """While the device works on one batch, this thread and the CPU's work on the other."""

    def __init__(
        self, context: Context, to_pool: bool, kernel: int | None, cpu: CpuMover, buffer_bytes: int
    ) -> None:
        self._context, self._to_pool, self._cpu = context, to_pool, cpu
        self.streams = Streams(context.device, to_pool, kernel)
        self._stages = itertools.cycle([Stage(buffer_bytes, bool(kernel)) for _ in range(2)])
        self._turns = Turns(deque[GpuCopy])
        self._work = threading.Condition(threading.Lock())
        self._flying: deque[_Flight] = deque()
        self.busy_since: float | None = None

    def start(self) -> None:
        name = f"cuda{self._context.device}-{'put' if self._to_pool else 'get'}"
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, job: GpuCopy) -> None:
        with self._work:
            self._turns.line_of(job.tenant).append(job)
            self._work.notify()

    def check(self) -> None:
        """End the daemon unless the streams can run dry: a spoilt context fails every call."""
        try:
            with self._context.current():
                self.streams.drain()
        except CudaError:
            end_daemon()

    def _run(self) -> None:
        try:
            with self._context.current():
                while True:
                    self._serve(self._next_line())
        except Exception:
            end_daemon()

    def _next_line(self) -> deque[GpuCopy]:
        while True:
            with self._work:
                if line := self._turns.next():
                    return line
                if not self._flying:
                    self.busy_since = None
                    self._work.wait()
                    continue
            self._finish_oldest()

    def _serve(self, line: deque[GpuCopy]) -> None:
        """Begin the next batch of the line's first job, or take that job off the line."""
        job = line[0]
        try:
            if not (job.abandoned or job.error) and (batch := next(job.batches, None)):
                if len(self._flying) == 2:
                    self._finish_oldest()
                self._begin(job, batch)
                with self._work:
                    self._turns.charge(job.tenant, batch.size)
                return
        except Exception as error:
            self._fail(error, job)
        line.popleft()
        job.release()

    def _begin(self, job: GpuCopy, batch: Batch) -> None:
        stage = next(self._stages)
        steps = batch.steps(stage.buffers)
        if steps.cpu and not self._to_pool:
            self._run_on_cpu(steps.cpu, job.tenant)
        self.busy_since = time.monotonic()
        self.streams.enqueue(steps, stage)
        job.holds += 1
        self._flying.append(_Flight(job, batch, steps, stage))

    def _finish_oldest(self) -> None:
        self.busy_since = time.monotonic()
        job, batch, steps, stage = self._flying[0]
        try:
            stage.wait()
            if steps.cpu and self._to_pool:
                self._run_on_cpu(steps.cpu, job.tenant)
        except Exception as error:
            return self._fail(error, job)
        metrics.BYTES[batch.route].inc(batch.size)
        self._flying.popleft()
        job.release()

    def _run_on_cpu(self, move: Move, tenant: str) -> None:
        self.busy_since = None  # waiting in line is no stall, and the CPU's threads report theirs
        self._cpu.submit([move], self._to_pool, tenant).result()

    def _fail(self, error: Exception, culprit: GpuCopy) -> None:
        """Fail all that is in flight: CUDA may report one batch's error in a call for the next."""
        self.check()
        if isinstance(error, CudaError):
            log.error("a copy failed: %s", error)
            metrics.ERRORS.inc()
            error = Unavailable(f"the GPU's copy failed ({error}); recompute, and check the GPU")
        culprit.error = error
        while self._flying:
            job = self._flying.popleft().job
            job.error = error
            job.release()
