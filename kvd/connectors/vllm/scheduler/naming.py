"""Stands between vLLM and the scheduler's half, so that KV moves only under keys that are true.

It holds a request back until its adapter and media have names, and follows what changes them.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from kvd.connectors.common.logs import log
from kvd.connectors.vllm import compat
from kvd.connectors.vllm.hooks import Hooks
from kvd.connectors.vllm.keys import carried_media, media
from kvd.connectors.vllm.keys.adapters import Adapters
from kvd.connectors.vllm.keys.provenance import Tracer
from kvd.connectors.vllm.keys.updates import Updates
from kvd.connectors.vllm.messages import WEIGHTS, News, Plan, Step
from kvd.connectors.vllm.scheduler.scheduler import Scheduler
from kvd.connectors.vllm.settings import Settings


class Guard:
    """`core` is vLLM's EngineCore."""

    def __init__(
        self, config: Any, settings: Settings, plan: Plan, scheduler: Scheduler, core: Any
    ) -> None:
        self._scheduler, self._core = scheduler, core
        self._keys = scheduler.keys
        self._decodes = config.kv_transfer_config.kv_role != "kv_producer"
        self._updates = Updates(config, self._keys, settings.revision, scheduler.reset)
        self._adapters = Adapters(config.parallel_config.world_size)
        self._hasher = media.Hasher(config.model_config.multimodal_config)
        self._tracer = Tracer(config, plan, self._keys, self._adapters.replacements)
        self._heard: dict[int, int] = {}  # the last news of each rank
        self._requests: dict[str, Any] = {}
        self._unnamed: dict[str, list[Future | None]] = {}  # with the hashes of their media
        self._must_load: dict[str, int] = {}  # leading tokens that this engine cannot compute
        self._local: dict[str, int] = {}
        self._hooks = Hooks()
        for name in "collective_rpc", "add_lora", "remove_lora", "wake_up":
            self._hooks.wrap(core, name, self._call_workers)
        self._hooks.wrap(core, "set_weight_version", self._set_weight_version)
        self._hooks.wrap(core, "reset_encoder_cache", self._reset_encoder_cache)

    def add(self, request: Any) -> None:
        request_id, lora = request.request_id, request.lora_request
        self._requests[request_id] = request
        inputs = self._keys.inputs(request)
        if lora and lora.load_inplace:
            self._keys.bypass(request, "load_inplace")
        elif lora:
            self._adapters.ask(request_id, lora)
        if self._decodes and not request.mm_features:
            self._must_load[request_id] = carried_media.stand_in(request, inputs)
        self._unnamed[request_id] = [self._hasher.start(item) for item in request.mm_features]
        if self._can_name(request_id):
            self._name(request)

    def holds(self, request: Any) -> bool:
        return request.request_id in self._unnamed

    def match(self, request: Any, local: int) -> int | None:
        if self.holds(request) or (tokens := self._scheduler.match(request, local)) is None:
            return None
        if not self._keys.inputs(request).may_load:
            tokens = 0
        if local + tokens < self._must_load.get(request.request_id, 0):
            why = "it came without its media, and their KV could not be loaded. Send it again"
            log.error("kvd: request %r fails: %s", request.request_id, why)
            compat.fail_request(self._core.scheduler, request.request_id, f"kvd: {why}")
            return None
        self._local[request.request_id] = local
        return tokens

    def admit(self, request: Any, blocks: Any, external: int) -> None:
        self._updates.just_named = False
        self._tracer.admit(request, blocks, self._local.pop(request.request_id, None), external)
        self._scheduler.admit(request, blocks, external)

    def next_step(self, output: Any) -> Step:
        """The scheduler's, with what the workers need to check its keys."""
        self._tracer.step(output, self._requests)
        self._name_ready()
        step = self._scheduler.next_step(output)
        step.heard = dict(self._heard)
        step.questions, self._adapters.questions = self._adapters.questions, {}
        for request_id in step.loads:
            if lora := getattr(self._requests.get(request_id), "lora_request", None):
                step.adapters[request_id] = lora
        return step

    def hear(self, reported: Sequence[News]) -> None:
        updated = []
        for news in reported:
            if news.number <= self._heard.get(news.rank, 0):
                continue
            self._heard[news.rank] = news.number
            if news.subject == WEIGHTS:
                updated.append(news.rank)
                continue
            self._adapters.hear(news)
            if news.event == "changed":
                self._disown(news.subject)
        if updated:
            self._updates.changed(updated)
        self._name_ready()

    def finish(self, request: Any) -> dict[str, Any] | None:
        if self.holds(request):  # it may have a ticket to end
            self._name(request)
        for table in self._requests, self._must_load, self._local:
            table.pop(request.request_id, None)
        params = self._scheduler.finish(request)
        if params and request.mm_features:
            params |= carried_media.params(self._keys.inputs(request))
        return params

    def reset(self) -> bool:
        return self._updates.cache_reset()

    def close(self) -> None:
        self._hooks.close()
        self._hasher.close()

    # Naming a request's inputs.

    def _can_name(self, request_id: str) -> bool:
        hashed = all(job is None or job.done() for job in self._unnamed[request_id])
        return hashed and self._adapters.answered(request_id)

    def _name_ready(self) -> None:
        for request_id in list(filter(self._can_name, self._unnamed)):
            self._name(self._requests[request_id])

    def _name(self, request: Any) -> None:
        inputs, lora = self._keys.inputs(request), request.lora_request
        jobs = self._unnamed.pop(request.request_id)
        if lora and not lora.load_inplace:
            inputs.adapter = self._adapters.take(request.request_id, lora)
            if not inputs.adapter and not request.is_finished():
                self._keys.bypass(request, "unknown_adapter", lora.lora_path)
        if request.mm_features:
            inputs.contents = [_result(job) for job in jobs]
            inputs.media = list(map(media.describe, request.mm_features, inputs.contents))
            if self._decodes:
                carried_media.adopt(request, inputs)
        self._scheduler.add(request)

    def _disown(self, adapter_id: int) -> None:
        for request in self._requests.values():
            inputs = self._keys.inputs(request)
            if inputs.adapter and request.lora_request.lora_int_id == adapter_id:
                inputs.adapter = inputs.origin = None
                self._keys.bypass(request, "changed_adapter", request.lora_request.lora_name)

    # Calls of the engine's core.

    def _poll(self) -> None:
        for news in self._core.model_executor.collective_rpc("kvd_news", args=(self._heard,)):
            self.hear(news)

    def _call_workers(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        """Asks at once what the call changed. A step would tell too late for its own lookups."""
        result = method(*args, **kwargs)
        self._poll()
        return result

    def _set_weight_version(self, method: Callable, weight_version: str) -> None:
        method(weight_version)
        self._poll()
        self._updates.named(weight_version)

    def _reset_encoder_cache(self, method: Callable) -> None:
        method()
        self._tracer.encoder_cache_reset()


def _result(job: Future | None) -> str | None:
    return job.result() if job and job.done() and not job.exception() else None
