"""The keys of a request's blocks."""

import re
import time
from typing import Any

import kvd
from kvd.connectors.vllm.identity import digest, fingerprint
from kvd.connectors.vllm.releases import lookahead_tokens
from kvd.connectors.vllm.settings import log


class Chain:
    """One request's keys, which grow with it."""

    def __init__(self, model: kvd.Model, request: Any, root: bytes, lookahead: int) -> None:
        self._model, self._request, self._root, self.lookahead = model, request, root, lookahead
        self._keys: list[bytes] = []

    def keys(self, tokens: int) -> list[bytes]:
        """The keys of the first `tokens` tokens. The last may be that of a short block."""
        size = self._model.block_tokens
        full = tokens // size
        while len(self._keys) < full:
            self._keys.append(self._key(len(self._keys), (len(self._keys) + 1) * size))
        return self._keys[:full] + ([self._key(full, tokens)] if tokens % size else [])

    def _key(self, index: int, end: int) -> bytes:
        start, reach = index * self._model.block_tokens, end + self.lookahead
        tokens = self._request.all_token_ids[start:reach]
        salt = self._keys[index - 1] if index else self._root
        # An image counts from the block where it starts, so the text before it is still shared.
        media = [
            (item.modality, item.identifier, item.mm_position.offset, item.mm_position.length)
            for item in self._request.mm_features
            if start <= item.mm_position.offset < reach
        ]
        if media or self.lookahead:
            salt += digest([media, list(tokens[end - start :])])
        return self._model.keys(tokens[: end - start], salt=salt, partial=True)[0]


class Keys:
    """Starts each request's chain from what sets it apart: its adapter, salt and epoch."""

    def __init__(self, config: Any, model: kvd.Model) -> None:
        self._model = model
        self.lookahead = lookahead_tokens(config)
        self.epoch = ""
        self.reset_at = 0.0
        # The data-parallel ranks of one launch agree on this, and no other engine has it.
        engine = re.sub(r"(_dp\d+)+$", "", config.kv_transfer_config.engine_id)
        self._launch = [config.instance_id, engine]
        self._adapters: dict[tuple, str | None] = {}
        multimodal = config.model_config.multimodal_config
        # With both of these caches off, vLLM numbers images instead of hashing them.
        self._media_is_hashed = config.cache_config.enable_prefix_caching or bool(
            multimodal and multimodal.mm_processor_cache_gb
        )

    def reset(self) -> None:
        """Move to keys that nobody has used. A count alone would meet another run's weights."""
        self.epoch = digest([self._launch, self.epoch]).hex()[:32]
        self.reset_at = time.time()
        self._adapters.clear()

    def chain(self, request: Any, epoch: str | None = None) -> Chain | None:
        """None for a request whose KV cannot be named for certain."""
        if request.prompt_embeds is not None or request.resumable:
            return None
        if request.mm_features and not self._media_is_hashed:
            return None
        adapter = None
        if request.lora_request and not (adapter := self._adapter(request.lora_request)):
            return None
        root = {
            "epoch": self.epoch if epoch is None else epoch,
            "adapter": adapter,
            "salt": request.cache_salt,
        }
        return Chain(self._model, request, digest(root), self.lookahead)

    def _adapter(self, lora: Any) -> str | None:
        """The adapter's contents, unless its files have changed since the engine first saw it."""
        now = fingerprint(lora.lora_path)
        seen = self._adapters.setdefault((lora.lora_int_id, lora.lora_name, lora.lora_path), now)
        if seen is not None and seen != now:
            log.warning(
                "kvd: the adapter at %s has changed; it goes uncached until the cache is reset",
                lora.lora_path,
            )
            seen = self._adapters[lora.lora_int_id, lora.lora_name, lora.lora_path] = None
        return seen and f"{lora.lora_name}@{seen}"
