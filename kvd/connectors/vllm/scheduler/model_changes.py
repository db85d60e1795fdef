"""Learns of new weights and adapters, from the workers' events and the calls of vLLM's core."""

from collections.abc import Callable, Sequence
from typing import Any

from kvd.connectors.vllm.hooks import Hooks
from kvd.connectors.vllm.identity.worker_methods import HARMLESS
from kvd.connectors.vllm.keys.provenance import Provenance
from kvd.connectors.vllm.keys.updates import WeightUpdates
from kvd.connectors.vllm.messages import WEIGHTS, ModelEvent
from kvd.connectors.vllm.scheduler.naming import Namer


class ModelChanges:
    """Passes each change on to the part whose keys it concerns. `core` is vLLM's EngineCore."""

    def __init__(
        self, core: Any, updates: WeightUpdates, namer: Namer, provenance: Provenance
    ) -> None:
        self._core, self._updates, self._namer, self._provenance = core, updates, namer, provenance
        self.acked: dict[int, int] = {}  # the number of each rank's last event
        self._hooks = Hooks()
        self._hooks.wrap(core, "collective_rpc", self._collective_rpc)
        if hasattr(core, "checkpoint_state"):  # since 0.34
            self._hooks.wrap(core, "release_kv_cache_memory", self._release_kv_cache_memory)
        for name in "add_lora", "remove_lora", "wake_up":
            self._hooks.wrap(core, name, self._call_workers)
        self._hooks.wrap(core, "set_weight_version", self._set_weight_version)
        self._hooks.wrap(core, "reset_encoder_cache", self._reset_encoder_cache)

    def update(self, events: Sequence[ModelEvent]) -> None:
        """Takes the workers' events, which they repeat until those are acknowledged."""
        updated = []
        for event in events:
            if event.number <= self.acked.get(event.rank, 0):
                continue
            self.acked[event.rank] = event.number
            if event.subject == WEIGHTS:
                updated.append(event.rank)
                continue
            self._namer.adapters.update(event)
            if event.kind == "changed":
                self._namer.disown(event.subject)
        if updated:
            self._updates.changed(updated)
        self._namer.name_ready()

    def close(self) -> None:
        self._hooks.close()

    def _poll(self) -> None:
        for events in self._core.model_executor.collective_rpc("kvd_events", args=(self.acked,)):
            self.update(events)

    def _collective_rpc(self, call: Callable, /, method: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(method, str) and method in HARMLESS):
            self._updates.just_named = False  # the next reset may be for what this changes
        elif method == "checkpoint_restore":
            self._updates.restored()
        return self._call_workers(call, method, *args, **kwargs)

    def _release_kv_cache_memory(self, method: Callable, reset_connector: bool = True) -> None:
        """Keeps the keys through a process checkpoint, which changes no weights."""
        method(reset_connector and self._core.checkpoint_state()[0].name != "PREPARING")

    def _call_workers(self, method: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Makes a call, and asks at once what it changed: a step would tell too late."""
        result = method(*args, **kwargs)
        self._poll()
        return result

    def _set_weight_version(self, method: Callable, weight_version: str) -> None:
        method(weight_version)
        self._poll()
        self._updates.named(weight_version)

    def _reset_encoder_cache(self, method: Callable) -> None:
        method()
        self._provenance.encoder_cache_reset()
