"""Copies between one rank's pools and the daemon's, off the scheduler's thread."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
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


@dataclass
class _Attached:
    """The caches that serve from one attach until they are abandoned."""

    caches: list[kvd.Cache] = field(default_factory=list)
    is_abandoned: bool = False
    drops_puts: bool = False  # the daemon stores nothing that their pages held after that


class Copy:
    """A load or a save, over all of this rank's groups."""

    def __init__(
        self,
        verb: str,
        blocks: list[Blocks],
        attached: _Attached,
        started: Future,
        failures: FailureLog,
    ) -> None:
        self.is_load, self.blocks, self.attached = verb == "get", blocks, attached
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
        is_harmless = not self.is_load and self.attached.drops_puts
        return 1 if is_harmless or self.outcome() is not None else None


class Copier:
    """Starts copies, and attaches first if need be. No method but `close` waits for the daemon."""

    def __init__(
        self, settings: Settings, model: kvd.Model, parts: list[Part], runner: Any
    ) -> None:
        self._model, self._parts, self._runner = model, parts, runner
        self._timeout = settings.timeout
        self._device = torch.get_device_module(runner.device)
        self._connection = Connection(settings.socket)
        self._attached = _Attached()
        self._lock = threading.Lock()  # so that no copy starts on what is being abandoned
        self._failures = {"get": FailureLog("loads"), "put": FailureLog("saves")}
        self._background = BackgroundThread("kvd-copies")
        self._attaching = self._background.submit(self._attach, self._attached)

    def start(self, verb: str, blocks: list[Blocks]) -> Copy:
        """It runs after the device's queued work, which may still write these slots."""
        marks = [self._device.Event(), self._device.Event()]
        marks[0].record(self._runner.forward_stream)
        marks[1].record()
        started = self._background.submit(self._copy, verb, blocks, marks, self._attached)
        return Copy(verb, blocks, self._attached, started, self._failures[verb])

    def abandon(self, copy: Copy) -> None:
        """Gives up all copies on the attachment of this one, and attaches anew."""
        if (old := copy.attached).is_abandoned:
            return
        with self._lock:
            old.is_abandoned = True
            promises = [cache.abandon() for cache in old.caches]
        old.drops_puts, self._attached = all(promises), _Attached()
        self._background.submit(self._detach, old)
        self._attaching = self._background.submit(self._attach, self._attached)

    def is_free(self) -> int | None:
        """A vote for saving again: the daemon has answered since the last `abandon`, or died."""
        return 1 if self._attaching.done() else None

    def close(self) -> None:
        wait([self._background.submit(self._connection.close)], self._timeout)
        self._background.stop()

    def _copy(
        self, verb: str, blocks: list[Blocks], marks: list[Any], attached: _Attached
    ) -> list[Future]:
        caches = self._attach(attached)
        for mark in marks:
            mark.synchronize()
        # All that can raise comes before the first copy, which an error would leave unwatched.
        calls: list[tuple[kvd.Cache, Sequence[bytes], Any]] = [
            (cache, keys, slots.cpu()[:: part.page_slots] // part.page_slots)
            for table, keys, slots in blocks
            for part, cache in zip(self._parts, caches, strict=True)
            if part.table == table and keys
        ]
        with self._lock:
            if attached.is_abandoned:
                raise kvd.Unavailable("the daemon was silent, so the copy was given up")
            if verb == "get":
                return [cache.get(keys, pages) for cache, keys, pages in calls]
            return [cache.put(keys, pages, may_decline=True) for cache, keys, pages in calls]

    def _detach(self, attached: _Attached) -> None:
        for cache in attached.caches:
            cache.close()

    def _attach(self, attached: _Attached) -> list[kvd.Cache]:
        if not attached.caches:
            client, caches = self._connection.client(), []
            with contextlib.ExitStack() as undo:
                for part in self._parts:
                    where = {"layout": part.layout, "shard": part.shard, "group": part.group}
                    cache = client.attach(self._model, part.tensors, **where)  # type: ignore[arg-type]
                    caches.append(undo.enter_context(cache))
                undo.pop_all()
            attached.caches = caches
            for path, reason in {(cache.path, cache.path_reason) for cache in caches}:
                log.info("kvd: attached (%s): %s", path, reason)
        return attached.caches
