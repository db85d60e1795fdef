"""One drive's life: opened, watched, failed, probed and opened again."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from kvd.disk.drive import batch
from kvd.disk.drive.errors import DriveFailed, DriveRefused, explain
from kvd.disk.drive.file import PATIENCE, File, Traffic
from kvd.disk.drive.folder import Folder
from kvd.disk.drive.scheduler import Job, Scheduler, settle

log = logging.getLogger(__name__)

_TICKS = 10  # checks in each deadline
_LONGEST_PAUSE = 10  # ticks between probes
_RELAPSE = 300.0  # seconds within which the same fault is not logged again


class Drive:
    """A folder on one drive. No call blocks, and each may come from any thread.

    A fault is like a power cut: all calls fail, and the files are dead. The owner waits for
    `reopen`, loads what the new files hold, and calls `ready`. A read or write of a few MiB that
    takes longer than `deadline` seconds is a fault.
    """

    def __init__(
        self, path: "str | os.PathLike[str]", deadline: float = 10.0, threads: int = 16
    ) -> None:
        self.path = Path(path).absolute()
        self.fault: str | None = None
        """The cause and cure of the last fault, until `ready`."""
        self.faults = 0
        self._deadline, self._threads = deadline, threads
        self._folder = Folder(self.path)
        self._traffic = Traffic()
        self._names: Sequence[str] = ()
        self._lock = threading.RLock()
        self._scheduler: Scheduler | None = None  # of the last opening
        self._over = threading.Event()  # whether that opening has failed
        self._failed: list[Future[None]] = []
        self._wanted: Future[list[File]] = Future()  # by `open` or `reopen`
        self._asked = threading.Event()
        self._closing = threading.Event()
        self._closed: list[Future[None]] | None = None  # a list while the thread runs
        self._logged: tuple[str, float] = "", 0.0
        self._recovery_is_news = False

    @property
    def read_bytes(self) -> int:
        return self._traffic.read

    @property
    def written_bytes(self) -> int:
        return self._traffic.written

    def open(self, names: Sequence[str]) -> "Future[list[File]]":
        """Make and lock the folder, and open these files, which start empty. Call it once."""
        self._names, self._closed = list(names), []
        threading.Thread(target=self._watch, name="drive-watch", daemon=True).start()
        return self._wanted

    def reopen(self) -> "Future[list[File]]":
        """After a fault, probe until the files open again. No older read or write is left then."""
        wanted: Future[list[File]] = Future()
        with self._lock:
            self._wanted = wanted
            self._asked.set()
            if self._closing.is_set():
                settle(wanted, self._error("it is closed"))
        return wanted

    def ready(self) -> None:
        """Say that the files are in use. That ends a fault, unless there is a new one."""
        with self._lock:
            if self.fault and not self._over.is_set():
                self.fault = None
                level = logging.WARNING if self._recovery_is_news else logging.DEBUG
                log.log(level, "the drive at %s is in use again", self.path)

    def failed(self) -> "Future[None]":
        """Ends when the files that are open now fail, or are closed."""
        future: Future[None] = Future()
        with self._lock:
            if self._over.is_set():
                future.set_result(None)
            else:
                self._failed.append(future)
        return future

    def fail(self, cause: str) -> None:
        """Declare a fault that only the owner can see."""
        self._fail(self._scheduler, DriveFailed(cause))

    def fence(self) -> "Future[None]":
        """Ends when no read that was started so far can land any more. It never fails."""
        if self._scheduler:
            return self._scheduler.fence()
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def close(self) -> "Future[None]":
        """Fail all calls, without a sync. Ends once the folder is unlocked: never, if it hangs."""
        future: Future[None] = Future()
        with self._lock:
            self._closing.set()
            self._asked.set()
            if self._closed is None:
                future.set_result(None)
            else:
                self._closed.append(future)
        self.fail("it is closed")
        settle(self._wanted, self._error("it is closed"))
        return future

    def _watch(self) -> None:
        batch.warm_up()
        tick, pause, first = self._deadline / _TICKS, 1, True
        while scheduler := self._new_scheduler():
            began = time.monotonic()
            self._watch_opening(scheduler, tick, first)
            scheduler.fence(writes=True).result()
            self._folder.close()  # so that the drive can be unmounted and mended
            lasted, first = time.monotonic() - began, False
            pause = 1 if lasted > _LONGEST_PAUSE * tick else pause
            self._closing.wait(pause * tick)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._asked.wait()
        with self._lock:
            waiting, self._closed = self._closed or [], None
        for future in waiting:
            settle(future)

    def _new_scheduler(self) -> Scheduler | None:
        with self._lock:
            if self._closing.is_set():
                return None
            self._over.clear()
            scheduler: Scheduler = Scheduler(
                self._threads, self._deadline, lambda error: self._fail(scheduler, error)
            )
            self._scheduler = scheduler
            return scheduler

    def _watch_opening(self, scheduler: Scheduler, tick: float, first: bool) -> None:
        """Open the files, and check them and the deadlines until there is a fault."""
        files: list[File] = []

        def run(_: int) -> None:
            opened = self._folder.open(self._names)
            files.extend(File(file, self._folder, scheduler, self._traffic) for file in opened)

        job = scheduler.submit(Job(run, lambda: files, patience=PATIENCE))
        job.add_done_callback(partial(self._opened, first))
        last = time.monotonic()
        while not self._over.wait(tick):
            now = time.monotonic()
            scheduler.postpone(now - last - tick)  # SIGSTOP is not the drive's fault
            last = now
            if cause := scheduler.overdue():
                self._fail(scheduler, DriveFailed(cause))
            elif job.done():
                job = scheduler.submit(Job(lambda _: self._folder.check()))

    def _opened(self, first: bool, job: "Future[list[File]]") -> None:
        if first or not job.exception():
            with self._lock:
                wanted = self._wanted
                if not first and not self._closing.is_set():
                    self._asked.clear()
            settle(wanted, job.exception() or job.result())

    def _fail(self, scheduler: Scheduler | None, error: Exception) -> None:
        with self._lock:
            if not scheduler or scheduler is not self._scheduler or self._over.is_set():
                return
            cause = explain(error)
            if not self._closing.is_set():
                self._record(cause, isinstance(error, DriveRefused) and not self._wanted.done())
            self._over.set()
            waiting, self._failed = self._failed, []
            scheduler.stop(self._error(cause, isinstance(error, DriveRefused)))
        for future in waiting:
            settle(future)

    def _record(self, cause: str, told: bool) -> None:
        """Count and log a fault, unless it goes on. `told` is whether `open` reports it."""
        earlier, self.fault = self.fault, cause  # first: who sees the count must see the cause
        if not earlier:
            self.faults += 1
            now, (logged, when) = time.monotonic(), self._logged
            self._recovery_is_news = cause != logged or now - when > _RELAPSE
            self._logged = cause, now
            if self._recovery_is_news and not told:
                log.error("the drive at %s is not used until it recovers: %s", self.path, cause)

    def _error(self, cause: str, refused: bool = False) -> DriveFailed:
        return (DriveRefused if refused else DriveFailed)(f"cannot use {self.path}: {cause}")
