"""The path for tensors that the daemon cannot map: the worker copies, through a staging area."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress

import torch

from kvd import errors
from kvd.client.attachment import Link, always
from kvd.client.paths.device import Device
from kvd.client.paths.device_staging import DeviceStaging
from kvd.client.paths.direct import Choice, Job
from kvd.client.paths.ordered import Ordered
from kvd.client.paths.staging import TRAYS, Staging
from kvd.client.tensors import Pages
from kvd.geometry.request import request_of
from kvd.protocol.connection import Connection


class StagedPath:
    """With `fallback`, the daemon is told the reason why a faster path does not serve."""

    def __init__(
        self,
        connection: Connection,
        pages: Pages,
        device: Device | None,
        reason: str,
        fallback: bool = False,
    ) -> None:
        self.choice = Choice("staged", reason)
        self._connection = connection
        self._layout = pages.layout
        self._staging = DeviceStaging(pages, device) if device else Staging(pages)
        try:
            request = self._staging.attach_request()
            request.fallback = reason if fallback else ""
            self._link = Link(connection, always(request, [self._staging.segment.fd]))
        except BaseException:
            self._staging.close()
            raise
        self._replies: deque[Future[None]] = deque(maxlen=TRAYS)
        self._ordered = Ordered(device, self._transfer, self._detach)

    def submit(self, job: Job) -> "Future[None]":
        self._connection.check_usable()
        # The daemon sees only the staging area's pages, so the worker's are checked here.
        request_of(self._layout, len(job.keys), job.pages, job.layers, job.tail, job.to_pool)
        return self._ordered.submit(job)

    def close(self) -> None:
        self._ordered.close()

    def _detach(self) -> None:
        self._link.close()
        self._staging.close()

    # Engines make their tensors in this mode, and only it may change them.
    @torch.inference_mode()
    def _transfer(self, job: Job) -> None:
        """Send the job in parts. Each takes three steps, and is one step behind the part before."""
        starts = range(0, max(len(job.keys), 1), self._staging.keys)
        steps = self._put_steps if job.to_pool else self._get_steps
        parts = [steps(job, start, len(starts) > 1) for start in starts]
        try:
            for turn in range(len(parts) + TRAYS - 1):
                # The newest first, so that the device and the daemon have work during the waits.
                for part in reversed(parts[max(turn - TRAYS + 1, 0) : turn + 1]):
                    next(part, None)
        except BaseException:
            wait(self._replies)
            self._staging.drain()
            raise
        finally:
            if len(starts) > 1:
                with suppress(errors.Error):
                    self._link.send(self._part(job, 0, 0).message()).result()

    def _put_steps(self, job: Job, start: int, more: bool) -> Iterator[None]:
        gathered = self._staging.gather(self._part(job, start), self._tray(start))
        yield
        gathered()
        reply = self._send(job, start, more)
        yield
        try:
            reply.result()
        except errors.PoolFull as full:
            raise errors.no_room(start + full.stored, len(job.keys)) from None

    def _get_steps(self, job: Job, start: int, more: bool) -> Iterator[None]:
        reply = self._send(job, start, more)
        yield
        try:
            reply.result()
        except errors.Miss as miss:
            self._staging.scatter(self._part(job, start, miss.loaded), self._tray(start))
            raise errors.missing(start + miss.loaded, len(job.keys)) from None
        scattered = self._staging.scatter(self._part(job, start), self._tray(start))
        yield
        scattered()

    def _send(self, job: Job, start: int, more: bool) -> "Future[None]":
        part = self._part(job, start)
        pages = self._staging.page_numbers(self._tray(start), len(part.pages))
        message = part._replace(pages=pages).message()
        message.more = more
        self._replies.append(self._link.send(message))
        return self._replies[-1]

    def _part(self, job: Job, start: int, count: int | None = None) -> Job:
        per_key = self._layout.pages_per_key
        stop = start + (self._staging.keys if count is None else count)
        return job._replace(
            keys=job.keys[start:stop],
            pages=job.pages[start * per_key : stop * per_key],
            tail=job.tail if stop >= len(job.keys) > start else None,
        )

    def _tray(self, start: int) -> int:
        return start // self._staging.keys % TRAYS
