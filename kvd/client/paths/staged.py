"""The path for tensors that the daemon cannot map: the worker copies, through a staging area."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import suppress

import torch

from kvd import errors
from kvd.client.attachment import Attachment, always
from kvd.client.paths.device import Device
from kvd.client.paths.device_staging import DeviceStaging
from kvd.client.paths.direct import Choice
from kvd.client.paths.ordered import Ordered
from kvd.client.paths.staging import TRAYS, Staging
from kvd.client.tensors import Pages
from kvd.client.transfer import Transfer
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
            self._attachment = Attachment(connection, always(request, [self._staging.segment.fd]))
        except BaseException:
            self._staging.close()
            raise
        self._is_abandoned = False
        self._replies: deque[Future[None]] = deque(maxlen=TRAYS)
        self._ordered = Ordered(device, self._transfer, self._detach)

    def submit(self, transfer: Transfer) -> "Future[None]":
        self._connection.check_usable()
        # The daemon sees only the staging area's pages, so the worker's are checked here.
        request_of(
            self._layout,
            len(transfer.keys),
            transfer.pages,
            transfer.layers,
            transfer.tail,
            transfer.to_pool,
        )
        return self._ordered.submit(transfer)

    def close(self) -> None:
        self._ordered.close()

    def abandon(self) -> bool:
        self._is_abandoned = True
        self._attachment.abandon()
        return True  # only parts that were gathered before have been sent

    def _detach(self) -> None:
        self._attachment.close()
        self._staging.close()

    # Engines make their tensors in this mode, and only it may change them.
    @torch.inference_mode()
    def _transfer(self, transfer: Transfer) -> None:
        """Send the transfer in parts. Each takes three steps, one step behind the part before."""
        if self._is_abandoned:  # by now, the engine may have unmapped its pages
            raise errors.Unavailable("the cache was abandoned; attach again")
        starts = range(0, max(len(transfer.keys), 1), self._staging.keys)
        steps = self._put_steps if transfer.to_pool else self._get_steps
        parts = [steps(transfer, start, len(starts) > 1) for start in starts]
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
                    self._attachment.send(self._part(transfer, 0, 0).message()).result()

    def _put_steps(self, transfer: Transfer, start: int, more: bool) -> Iterator[None]:
        gathered = self._staging.gather(self._part(transfer, start), self._tray(start))
        yield
        gathered()
        reply = self._send(transfer, start, more)
        yield
        try:
            reply.result()
        except errors.PoolFull as full:
            raise errors.no_room(start + full.stored, len(transfer.keys)) from None

    def _get_steps(self, transfer: Transfer, start: int, more: bool) -> Iterator[None]:
        reply = self._send(transfer, start, more)
        yield
        try:
            reply.result()
        except errors.Miss as miss:
            self._staging.scatter(self._part(transfer, start, miss.loaded), self._tray(start))
            raise errors.missing(start + miss.loaded, len(transfer.keys)) from None
        scattered = self._staging.scatter(self._part(transfer, start), self._tray(start))
        yield
        scattered()

    def _send(self, transfer: Transfer, start: int, more: bool) -> "Future[None]":
        part = self._part(transfer, start)
        pages = self._staging.page_numbers(self._tray(start), len(part.pages))
        message = part._replace(pages=pages).message()
        message.more = more
        self._replies.append(self._attachment.send(message))
        return self._replies[-1]

    def _part(self, transfer: Transfer, start: int, count: int | None = None) -> Transfer:
        per_key = self._layout.pages_per_key
        stop = start + (self._staging.keys if count is None else count)
        return transfer._replace(
            keys=transfer.keys[start:stop],
            pages=transfer.pages[start * per_key : stop * per_key],
            tail=transfer.tail if stop >= len(transfer.keys) > start else None,
        )

    def _tray(self, start: int) -> int:
        return start // self._staging.keys % TRAYS
