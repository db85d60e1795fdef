"""Copies between one rank's pools and the daemon's, off the scheduler's thread."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch

import kvd
from kvd.connectors.common.background import BackgroundThread, Connection
from kvd.connectors.common.logs import FailureLog, log
from kvd.connectors.sglang.pools import Part, Table
from kvd.connectors.sglang.settings import Settings


class Blocks(NamedTuple):
    """Some keys, and their slots in one table: one for each token, or for each state."""

    table: Table
    keys: Sequence[bytes]
    slots: torch.Tensor


class Copy:
    """A load or a save, over all of this rank's groups."""

    def __init__(self, started: Future, failures: FailureLog) -> None:
        self._started, self._failures = started, failures

    def outcome(self) -> bool | None:
        """Whether it worked. None while anything may still touch the slots."""
        if not self._started.done():
            return None
        futures = [self._started] if self._started.exception() else self._started.result()
        if not all(future.done() for future in futures):
            return None
        error = next(filter(None, (future.exception() for future in futures)), None)
        self._failures.note(error)
        return error is None

    def ended(self) -> int | None:
        """A vote for freeing the slots."""
        return None if self.outcome() is None else 1


class Copier:
    """Starts copies, and attaches first if need be. No method waits for the daemon."""

    def __init__(
        self, settings: Settings, model: kvd.Model, parts: list[Part], runner: Any
    ) -> None:
        self._model, self._parts, self._runner = model, parts, runner
        self._timeout = settings.timeout
        self._device = torch.get_device_module(runner.device)
        self._connection = Connection(settings.socket)
        self._caches: list[kvd.Cache] = []
        self._failures = {"get": FailureLog("loads"), "put": FailureLog("saves")}
        self._background = BackgroundThread("kvd-copies")
        self._background.submit(self._attach)

    def start(self, verb: str, blocks: list[Blocks]) -> Copy:
        """It runs after the device's queued work, which may still write these slots."""
        marks = [self._device.Event(), self._device.Event()]
        marks[0].record(self._runner.forward_stream)
        marks[1].record()
        return Copy(self._background.submit(self._copy, verb, blocks, marks), self._failures[verb])

    def close(self) -> None:
        wait([self._background.submit(self._connection.close)], self._timeout)
        self._background.stop()

    def _copy(self, verb: str, blocks: list[Blocks], marks: list[Any]) -> list[Future]:
        caches = self._attach()
        for mark in marks:
            mark.synchronize()
        # All that can raise comes before the first copy, which an error would leave unwatched.
        calls = [
            (getattr(cache, verb), keys, slots.cpu()[:: part.page_slots] // part.page_slots)
            for table, keys, slots in blocks
            for part, cache in zip(self._parts, caches, strict=True)
            if part.table == table and keys
        ]
        return [copy(keys, pages) for copy, keys, pages in calls]

    def _attach(self) -> list[kvd.Cache]:
        if not self._caches:
            client, caches = self._connection.client(), []
            with contextlib.ExitStack() as undo:
                for part in self._parts:
                    where = {"layout": part.layout, "shard": part.shard, "group": part.group}
                    cache = client.attach(self._model, part.tensors, **where)  # type: ignore[arg-type]
                    caches.append(undo.enter_context(cache))
                undo.pop_all()
            self._caches = caches
            for path, reason in {(cache.path, cache.path_reason) for cache in caches}:
                log.info("kvd: attached (%s): %s", path, reason)
        return self._caches
