"""Follows the weights and adapters that one worker really holds, and tells the scheduler."""

import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from kvd.connectors.common.background import BackgroundThread
from kvd.connectors.common.digests import digest, stamp
from kvd.connectors.vllm.hooks import Hooks
from kvd.connectors.vllm.identity.weights import digest_cache
from kvd.connectors.vllm.identity.worker_methods import UPDATES
from kvd.connectors.vllm.messages import WEIGHTS, ModelEvent, Step

ADAPTER_FILES = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapter_model.pt",
]


class _Source(NamedTuple):
    """An adapter's files at one moment. It changes if any of them is written or replaced."""

    files: tuple[tuple[Path, tuple[int, ...]], ...]
    is_3d: bool


class _Adapter(NamedTuple):
    source: _Source | None
    name: Future  # its contents' hash, or None


class _PendingName(NamedTuple):
    adapter_id: int
    adapter: _Adapter
    deadline: float


class ModelWatcher:
    """Wraps the worker's methods that change its model, and makes an event of each change.

    All methods are for the thread that runs the model. Files are hashed on another.
    """

    def __init__(self, worker: Any, rank: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self._background = BackgroundThread("kvd-hash")
        self._numbers = itertools.count(1)
        self._events: list[ModelEvent] = []  # repeated until the scheduler acknowledges them
        self._adapters: dict[int, _Adapter] = {}  # each as loaded, or as it would be now
        self._pending: dict[str, _PendingName] = {}
        self._known_loaded: set[int] = set()  # as the scheduler was told
        self._manager: Any = getattr(worker.model_runner, "lora_manager", None)
        self._hooks = Hooks()
        self._hooks.put(worker, "kvd_events", self._poll)
        for name in UPDATES:
            self._hooks.wrap(worker, name, self._update_weights)
        self._hooks.wrap(worker, "sleep", self._sleep)
        self._hooks.wrap(worker.get_model(), "load_weights", self._update_weights)
        self._hooks.wrap(self._manager, "_load_adapter", self._load_adapter)

    def begin(self, step: Step) -> set[str]:
        """Starts to name the step's adapters. Returns its loads whose keys are out of date."""
        self._forget(step.acked)
        for request_id, lora in step.adapters_to_name.items():
            deadline = time.monotonic() + self._timeout
            self._pending[request_id] = _PendingName(lora.lora_int_id, self._expect(lora), deadline)
        for lora in step.load_adapters.values():
            self._expect(lora)
        changed = self.unacked_changes(step)
        return {
            request_id
            for request_id in step.loads
            if WEIGHTS in changed
            or (
                request_id in step.load_adapters
                and step.load_adapters[request_id].lora_int_id in changed
            )
        }

    def unacked_changes(self, step: Step) -> set[int]:
        """What has changed here, and was not known when the step was planned."""
        acked = step.acked.get(self._rank, 0)
        return {n.subject for n in self._events if n.kind == "changed" and n.number > acked}

    def events(self) -> list[ModelEvent]:
        """All that the scheduler has not acknowledged."""
        if self._known_loaded or self._pending:
            loaded = self._manager.list_adapters()
            for adapter_id in self._known_loaded - loaded:
                self._emit("evicted", adapter_id)
            self._known_loaded &= loaded
            self._answer(loaded)
        return list(self._events)

    def close(self) -> None:
        self._hooks.close()
        self._background.stop()

    def _poll(self, acked: dict[int, int]) -> list[ModelEvent]:
        self._forget(acked)
        return self.events()

    def _forget(self, acked: dict[int, int]) -> None:
        self._events = [event for event in self._events if event.number > acked.get(self._rank, 0)]

    def _emit(self, kind: Any, subject: int, *answer: Any) -> None:
        self._events.append(ModelEvent(self._rank, next(self._numbers), kind, subject, *answer))

    def _answer(self, loaded: set[int]) -> None:
        for request_id, (adapter_id, adapter, deadline) in list(self._pending.items()):
            ready = adapter.name.done() and self._adapters[adapter_id] is adapter
            if adapter.name.done() or time.monotonic() > deadline:
                del self._pending[request_id]
                if lasts := ready and adapter_id in loaded:
                    self._known_loaded.add(adapter_id)
                name = adapter.name.result() if ready else None
                self._emit("named", adapter_id, request_id, name, lasts)

    def _update_weights(self, method: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self._emit("changed", WEIGHTS)  # first, since an update that fails may be half done
        return method(*args, **kwargs)

    def _sleep(self, method: Callable, level: int = 1) -> Any:
        if level >= 2:  # it discards the weights
            self._emit("changed", WEIGHTS)
        return method(level)

    def _load_adapter(self, method: Callable, lora_request: Any) -> Any:
        source = _source(lora_request)
        model = method(lora_request)
        if current_platform.is_cpu():
            # Unpinned tensors still map their file, and would follow it if it were overwritten.
            for layer in model.loras.values():
                layer.lora_a, layer.lora_b = layer.lora_a.clone(), layer.lora_b.clone()
        self._record(lora_request.lora_int_id, source if source == _source(lora_request) else None)
        return model

    def _expect(self, lora: Any) -> _Adapter:
        """The adapter that a request would run with: the one in memory, or else its files."""
        if lora.lora_int_id not in self._manager.list_adapters():
            self._record(lora.lora_int_id, _source(lora))
        elif lora.lora_int_id not in self._adapters:
            self._record(lora.lora_int_id, None)
        return self._adapters[lora.lora_int_id]

    def _record(self, adapter_id: int, source: _Source | None) -> None:
        old = self._adapters.get(adapter_id)
        if old is None or old.source != source:
            self._adapters[adapter_id] = _Adapter(source, self._background.submit(_name, source))
            if old is not None:
                self._emit("changed", adapter_id)


def _source(lora: Any) -> _Source | None:
    """The adapter's files, or None if it is read from anywhere but a local directory."""
    # Subclasses bring their own tensors, and their path is only a label.
    if type(lora) is not LoRARequest or getattr(lora, "tensorizer_config_dict", None):
        return None
    try:
        paths = [Path(os.path.expanduser(lora.lora_path), name) for name in ADAPTER_FILES]
        files = tuple((path, _stamp(path)) for path in paths if path.is_file())
    except OSError:
        return None
    return _Source(files, lora.is_3d_lora_weight) if files else None


def _stamp(path: Path) -> tuple[int, ...]:
    with path.open("rb") as file:  # opening makes NFS fetch fresh attributes
        return stamp(os.fstat(file.fileno()))


def _name(source: _Source | None) -> str | None:
    """The hash of the files, if they are still as they were."""
    if source is None:
        return None
    paths = [path for path, _ in source.files]
    try:
        digests = digest_cache().digests(paths)
        hashes = dict(zip((path.name for path in paths), digests, strict=True))
        unchanged = all(_stamp(path) == earlier for path, earlier in source.files)
    except OSError:
        return None
    return digest([hashes, source.is_3d]).hex() if unchanged else None
