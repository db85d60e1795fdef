"""Holds each request back until the work that was queued before it on the device has run."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any

from kvd import errors
from kvd.client.paths.device import Device
from kvd.client.transfer import Transfer
from kvd.protocol.connection import running_future


class Ordered:
    """A thread that calls `serve` for one transfer after another, and `on_end` after the last.

    A transfer ends when `serve` does, or else with the future that `serve` returns.
    """

    def __init__(
        self,
        device: Device | None,
        serve: Callable[[Transfer], "Future[None] | None"],
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self._device, self._serve, self._on_end = device, serve, on_end
        self._transfers: queue.SimpleQueue[tuple[Transfer, Any, Future[None]] | None] = (
            queue.SimpleQueue()
        )
        self._lock = threading.Lock()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="kvd-ordered", daemon=True)
        self._thread.start()

    def submit(self, transfer: Transfer) -> "Future[None]":
        try:
            mark = self._device.mark() if self._device else None
        except RuntimeError as error:
            raise _failure(error) from error
        future = running_future()
        with self._lock:
            if self._closing:
                raise errors.InvalidRequest("the cache is closed; attach again")
            self._transfers.put((transfer, mark, future))
        return future

    def close(self) -> None:
        with self._lock:
            self._closing = True
            self._transfers.put(None)
        # A future's callback may run on that thread, and close the cache.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        for transfer, mark, future in iter(self._transfers.get, None):
            try:
                with self._device.own_stream() if self._device else nullcontext():
                    if mark is not None:
                        mark.synchronize()
                    rest = self._serve(transfer)
            except Exception as error:
                future.set_exception(_failure(error))
                continue
            if rest:
                rest.add_done_callback(partial(_pass_on, future))
            else:
                future.set_result(None)
        self._on_end()


def _pass_on(future: "Future[None]", ended: "Future[None]") -> None:
    if error := ended.exception():
        future.set_exception(error)
    else:
        future.set_result(None)


def _failure(error: Exception) -> errors.Error:
    if isinstance(error, errors.Error):
        return error
    return errors.Unavailable(f"the worker's own part of the copy failed ({error!r}); recompute")
