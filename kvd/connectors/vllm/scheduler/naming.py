"""Finds names for a request's adapter and media, without which it has no keys."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kvd.connectors.vllm.keys import carried_media, media
from kvd.connectors.vllm.keys.adapters import AdapterNames
from kvd.connectors.vllm.keys.keys import Keys
from kvd.connectors.vllm.scheduler.phases import Phase
from kvd.connectors.vllm.scheduler.request_state import Requests, RequestState


class Namer:
    """Fills in the `Inputs` of each request that is NAMING, and then passes it to `on_named`."""

    def __init__(
        self, config: Any, requests: Requests, keys: Keys, on_named: Callable[[RequestState], None]
    ) -> None:
        self._requests, self._keys, self._on_named = requests, keys, on_named
        self._decodes = config.kv_transfer_config.kv_role != "kv_producer"
        self._shares_encodings = config.ec_transfer_config is not None
        self._hasher = media.MediaHasher(config.model_config.multimodal_config)
        self.adapters = AdapterNames(config.parallel_config.world_size)

    def start(self, state: RequestState) -> None:
        """Has the hashes made. Most requests need none, and are named at once."""
        request = state.request
        inputs, lora = self._keys.inputs(request), request.lora_request
        if lora and lora.load_inplace:
            self._keys.bypass(request, "load_inplace")
        elif lora:
            self.adapters.ask(request.request_id, lora)
        if self._decodes and not request.mm_features:
            state.load.required = carried_media.stand_in(request, inputs)
        state.media_hashes = [self._hasher.start(item) for item in request.mm_features]
        if self._is_ready(state):
            self.name(state)

    def name_ready(self) -> None:
        """Names the requests whose hashes are in."""
        for state in filter(self._is_ready, self._requests.in_phase(Phase.NAMING)):
            self.name(state)

    def name(self, state: RequestState) -> None:
        """Names a request now. An input whose hash is not in counts as unknown."""
        request = state.request
        inputs, lora = self._keys.inputs(request), request.lora_request
        if lora and not lora.load_inplace:
            if self.adapters.answered(request.request_id):
                inputs.adapter = self.adapters.take(request.request_id, lora)
            if not inputs.adapter and not request.is_finished():
                self._keys.bypass(request, "unknown_adapter", lora.lora_path)
        if request.mm_features:
            inputs.contents = [_result(job) for job in state.media_hashes]
            items = zip(request.mm_features, inputs.contents, strict=False)  # more may be streamed
            inputs.media = [media.describe(*item, self._shares_encodings) for item in items]
            if self._decodes:
                carried_media.adopt(request, inputs)
        self._on_named(state)

    def finish(self, state: RequestState) -> None:
        """Ends the naming of a request that has ended."""
        if state.phase is Phase.NAMING:  # it may have a ticket to end
            self.name(state)
        if lora := state.request.lora_request:  # a name that came too late serves the next request
            self.adapters.take(state.request.request_id, lora)

    def disown(self, adapter_id: int) -> None:
        """Makes the requests of an adapter that has changed bypass kvd."""
        for request in (state.request for state in self._requests):
            inputs = self._keys.inputs(request)
            if inputs.adapter and request.lora_request.lora_int_id == adapter_id:
                inputs.adapter = inputs.origin = None
                self._keys.bypass(request, "changed_adapter", request.lora_request.lora_name)

    def close(self) -> None:
        self._hasher.close()

    def _is_ready(self, state: RequestState) -> bool:
        hashed = all(job is None or job.done() for job in state.media_hashes)
        return hashed and self.adapters.answered(state.request.request_id)


def _result(job: Future | None) -> str | None:
    return job.result() if job and job.done() and not job.exception() else None
