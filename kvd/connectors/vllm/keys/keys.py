"""Gathers what shapes a request's KV, and starts its key chain from that."""

import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import kvd
from kvd.connectors.common.digests import digest
from kvd.connectors.common.logs import log
from kvd.connectors.vllm.compat import lookahead_tokens, without_dp_rank
from kvd.connectors.vllm.identity.model_name import adapter_settings
from kvd.connectors.vllm.identity.release import release
from kvd.connectors.vllm.identity.request_fields import Unkeyable, unknown_fields
from kvd.connectors.vllm.keys.bypasses import Bypasses
from kvd.connectors.vllm.keys.media import Encoding, describe
from kvd.connectors.vllm.keys.origins import FIRST, Origin
from kvd.connectors.vllm.settings import Settings
from kvd.geometry.key_chain import KeyChain, Medium, request_salt

NAMED = "version:"  # starts the epoch of weights that have a name


@dataclass
class Inputs:
    """All but its tokens that shapes a request's KV, and how sure that is. `Namer` fills it in."""

    salt: str | None
    media: list[Medium]
    fields: dict[str, Any] = field(default_factory=dict)
    adapter: str | None = None  # the hash of its contents
    contents: list[str | None] = field(default_factory=list)  # of the media that it brought
    may_load: bool = True
    may_save: bool = True
    foreign: bool = False  # it may be given KV that its own keys do not describe
    origin: Origin | None = FIRST
    encodings: list[Encoding] = field(default_factory=list)
    counted: bool = False  # as a bypass


class Keys:
    """Starts each request's chain from its inputs, and from the epoch of the engine's weights."""

    def __init__(self, config: Any, model: kvd.Model) -> None:
        self._model = model
        self.lookahead = lookahead_tokens(config)
        self.bypasses = Bypasses()
        self.epoch = ""
        self.reset_at = 0.0
        self.resets = 0
        self.updates = 0  # of the weights, as the workers count them
        self.weights = ""  # what is known of their changes, for a hand-off's two engines to compare
        self.version: str | None = None  # the weights' name, if the next epoch is to be shared
        # The data-parallel ranks of one launch agree on this, and no other engine has it.
        ids = config.instance_id, config.kv_transfer_config.engine_id
        self.launch = list(map(without_dp_rank, ids))
        self._lora_settings = adapter_settings(config)
        # No test shows that releases treat adapters and unknown fields alike.
        shares = Settings.of(config.kv_transfer_config).share_across_releases
        self._engine = {"engine": "vLLM" if shares else release()}
        self._inputs: weakref.WeakKeyDictionary[Any, Inputs] = weakref.WeakKeyDictionary()
        self._logged_fields = False

    def reset(self) -> None:
        """Moves to the keys of `version`, or else to keys that nobody has used."""
        self.resets += 1
        self.reset_at = time.time()
        if self.version is None:  # counts alone would meet another run's weights
            self.epoch = digest([self.launch, self.resets, self.updates]).hex()[:32]
        else:
            self.epoch = NAMED + digest(self.version).hex()[:32]

    def chain(self, request: Any, epoch: str | None = None) -> KeyChain | None:
        """The request's keys, or None if its KV has no certain name. `epoch` is its prefill's."""
        inputs, lora = self.inputs(request), request.lora_request
        if not inputs.may_load or (lora and not inputs.adapter):
            return None
        if epoch is not None and epoch != self.epoch:
            inputs.foreign = True
        adapter = [lora.lora_name, inputs.adapter, self._lora_settings] if lora else None
        epoch = self.epoch if epoch is None else epoch
        fields = inputs.fields | self._engine if lora or inputs.fields else None
        salt = request_salt(cache_salt=inputs.salt, adapter=adapter, epoch=epoch, fields=fields)
        return KeyChain(self._model, request.all_token_ids, salt, self.lookahead, inputs.media)

    def may_save(self, request: Any) -> bool:
        """Whether the request's KV is still what its keys say."""
        inputs = self.inputs(request)
        return inputs.may_save and all(encoding.sound for encoding in inputs.encodings)

    def inputs(self, request: Any) -> Inputs:
        if (inputs := self._inputs.get(request)) is None:
            media = [describe(item, None) for item in request.mm_features]
            inputs = self._inputs[request] = Inputs(request.cache_salt, media)
            self._read(request, inputs)
        return inputs

    def bypass(self, request: Any, cause: str, detail: str = "", may_load: bool = False) -> None:
        """Stops the request's saves, and its loads unless `may_load`. Counts its first cause."""
        inputs = self.inputs(request)
        inputs.may_save = False
        inputs.may_load &= may_load
        if not inputs.counted:
            inputs.counted = True
            self.bypasses.note(cause, request.request_id, detail)

    def _read(self, request: Any, inputs: Inputs) -> None:
        if request.prompt_embeds is not None or request.prompt_is_token_ids is not None:
            self.bypass(request, "prompt_embeds")
        if request.resumable:
            self.bypass(request, "streamed_input")
        try:
            inputs.fields = unknown_fields(request)
        except Unkeyable as error:
            self.bypass(request, "unknown_field", str(error))
        if inputs.fields and not self._logged_fields:
            self._logged_fields = True
            log.info(
                "kvd: request %r sets %.200r, which may shape its KV. Requests share blocks only "
                "where such fields are equal.",
                request.request_id,
                sorted(inputs.fields),
            )
