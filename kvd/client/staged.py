"""The path for tensors that the daemon cannot map: the worker copies, through a staging area."""

import queue
import threading
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress

import torch

from kvd import errors
from kvd.client.direct import Job, shared_link
from kvd.client.staging import Staging
from kvd.client.tensors import Pages
from kvd.connection import Connection, running_future
from kvd.geometry.request import request_of


class StagedPath:
    name = "staged"

    def __init__(self, connection: Connection, pages: Pages) -> None:
        self._connection = connection
        self._layout = pages.layout
        self._staging = Staging(pages)
        self._link = shared_link(connection, self._staging.pages, staged=True)
        self._jobs: queue.SimpleQueue[tuple[Job, Future[None]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="kvd-staging", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> "Future[None]":
        self._connection.check_usable()
        # The daemon sees only the staging area's pages, so the worker's are checked here.
        request_of(self._layout, len(job.keys), job.pages, job.layers, job.tail, job.to_pool)
        future = running_future()
        with self._lock:
            if self._closing:
                raise errors.InvalidRequest("the cache is closed; attach again")
            self._jobs.put((job, future))
        return future

    def close(self) -> None:
        with self._lock:
            self._closing = True
            self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                # Engines make their tensors in this mode, and only it may change them.
                with torch.inference_mode():
                    self._transfer(job)
            except errors.Error as error:
                future.set_exception(error)
            except Exception as error:
                future.set_exception(errors.Unavailable(f"staging failed ({error!r}); recompute"))
            else:
                future.set_result(None)
        self._link.close()

    def _transfer(self, job: Job) -> None:
        """Send the job in parts, two at a time."""
        starts = range(0, max(len(job.keys), 1), self._staging.keys)
        flying: deque[tuple[int, Future[None]]] = deque()
        try:
            for start in starts:
                if len(flying) == 2:
                    self._finish(job, *flying.popleft())
                flying.append((start, self._begin(job, start, more=len(starts) > 1)))
            while flying:
                self._finish(job, *flying.popleft())
        finally:
            wait([future for _, future in flying])
            if len(starts) > 1:
                with suppress(errors.Error):
                    self._link.send(self._part(job, 0, 0).message()).result()

    def _begin(self, job: Job, start: int, more: bool) -> "Future[None]":
        part, half = self._part(job, start, self._staging.keys), self._half(start)
        if job.to_pool:
            self._staging.gather(part, half)
        message = part._replace(pages=self._staging.page_numbers(half, len(part.pages))).message()
        message.more = more
        return self._link.send(message)

    def _finish(self, job: Job, start: int, reply: "Future[None]") -> None:
        try:
            reply.result()
        except errors.PoolFull as full:
            raise errors.no_room(start + full.stored, len(job.keys)) from None
        except errors.Miss as miss:
            self._staging.scatter(self._part(job, start, miss.loaded), self._half(start))
            raise errors.missing(start + miss.loaded, len(job.keys)) from None
        if not job.to_pool:
            self._staging.scatter(self._part(job, start, self._staging.keys), self._half(start))

    def _part(self, job: Job, start: int, count: int) -> Job:
        per_key, stop = self._layout.pages_per_key, start + count
        return job._replace(
            keys=job.keys[start:stop],
            pages=job.pages[start * per_key : stop * per_key],
            tail=job.tail if stop >= len(job.keys) > start else None,
        )

    def _half(self, start: int) -> int:
        return start // self._staging.keys % 2
