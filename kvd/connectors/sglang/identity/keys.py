"""The keys of a request, or the reason why it bypasses kvd."""

import inspect
from pathlib import Path
from typing import Any

from sglang.srt.managers.req import Req

import kvd
from kvd.connectors.common.checkpoint import UnknownWeights, weights_digest
from kvd.connectors.common.logs import log
from kvd.connectors.sglang.identity import classified
from kvd.connectors.sglang.identity.model_name import digest_cache, plain, release
from kvd.geometry.key_chain import KeyChain, Medium, request_salt


class Keys:
    """Whether a request bypasses kvd is the same on all ranks, whatever their files hold.

    `launch` is a name that only this run of the engine has.
    """

    def __init__(self, model: kvd.Model, args: Any, launch: str) -> None:
        self._model, self._launch = model, launch
        self._updates = 0
        self._has_clones = self._is_nameless = False
        self._adapters: dict[str, Any] = {}  # by SGLang's id
        self._adapter_settings = {name: plain(getattr(args, name)) for name in classified.ADAPTER}
        self._knows_media = not any(getattr(args, name) for name in classified.FOREIGN_MEDIA)
        self._logged: set[str] = set()
        # The fields that must be at their defaults, which includes any that kvd does not know.
        self._defaults = {
            name: parameter.default
            for name, parameter in inspect.signature(Req).parameters.items()
            if name not in classified.REQUEST_KEYED | classified.REQUEST_HARMLESS
        }

    def chain(self, req: Any) -> KeyChain | None:
        if req.lora_id is None and (req.extra_key or "").endswith(tuple(self._adapters)):
            # SGLang appends an adapter's id to this key, so its tree would mix the two requests.
            req.skip_radix_cache_insert = True
            return self._bypass("an extra_key that ends with an adapter's id")
        if self._is_nameless:
            return self._bypass("new weights in a process that may have clones")
        for name, default in self._defaults.items():
            value = getattr(req, name, default)
            if value is not default and not (isinstance(value, int | str) and value == default):
                return self._bypass(name)
        # SGLang has these where it knows that no token's KV depends on later media. Each digest
        # covers the encoder's whole input, the processor and the span, of all items so far.
        media = [
            Medium(offset, 0, "sglang", digest.hex(), "")
            for offset, digest in req.media_prefix_identity.boundaries
        ]
        is_certain = media and self._knows_media and not req.lora_id
        if req.multimodal_inputs is not None and not is_certain:
            return self._bypass("media that kvd cannot name for certain")
        adapter = req.lora_id and self._adapters.setdefault(req.lora_id, self._private(req.lora_id))
        extra_key = (req.extra_key or "").removesuffix(req.lora_id or "")
        salt = request_salt(
            cache_salt=req._user_cache_salt,
            adapter=adapter,
            epoch=f"{self._launch}-{self._updates}" if self._updates else "",
            fields={"extra_key": extra_key} if extra_key else None,
        )
        return KeyChain(self._model, _Tokens(req), salt, media=media)  # type: ignore[arg-type]

    def add_adapter(self, adapter: Any, loaded_since_ns: int) -> None:
        """Names an adapter that SGLang has loaded from files, by their contents."""
        folder = Path(adapter.lora_path)
        try:
            if not (files := [file for file in folder.glob("*") if _is_adapters(file)]):
                raise UnknownWeights(f"{folder} is not a local folder of an adapter")
            contents = weights_digest(folder, files, digest_cache(), loaded_since_ns)
            name = [adapter.lora_name, contents, self._adapter_settings | {"engine": release()}]
        except UnknownWeights as cause:
            log.warning("kvd: no other engine gets the blocks of %r: %s", adapter.lora_name, cause)
            name = self._private(adapter.lora_id)
        # Under an id that had other contents, the tree may still have their KV.
        if self._adapters.setdefault(adapter.lora_id, name) != name:
            self._adapters[adapter.lora_id] = [*self._private(adapter.lora_id), name]

    def new_epoch(self, is_stale: bool) -> None:
        if not self._updates:
            log.info("kvd: the weights change, so this engine shares no more blocks with others")
        if is_stale:
            self._bypass("new weights, until the cache is flushed")
        self._updates += 1
        self._is_nameless = self._has_clones

    def expect_clones(self) -> None:
        """Processes restored from a checkpoint share `launch`, so it names no later weights."""
        self._has_clones = True

    def _private(self, lora_id: str) -> list[Any]:
        return [lora_id, self._launch]

    def _bypass(self, cause: str) -> Any:
        if cause not in self._logged:
            self._logged.add(cause)
            log.info("kvd: a request bypasses kvd (%s). This is logged once.", cause)


class _Tokens:
    """A request's tokens, wherever SGLang keeps them by now."""

    def __init__(self, req: Any) -> None:
        self._req = req

    def __getitem__(self, span: slice) -> Any:
        return self._req.full_untruncated_fill_ids[span]


def _is_adapters(file: Path) -> bool:
    return file.suffix in (".safetensors", ".bin", ".pt", ".json") and file.is_file()
