"""Follows where each request's KV comes from, and stops its saves if its keys would not be true."""

from collections import Counter
from collections.abc import Callable
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

from kvd.connectors.vllm import handoff_params
from kvd.connectors.vllm.keys.keys import Inputs, Keys
from kvd.connectors.vllm.keys.media import Encoding, Encodings
from kvd.connectors.vllm.keys.origins import FIRST, Origin, Origins
from kvd.connectors.vllm.messages import Plan, Rule


class Provenance:
    """Checks each request's pages and media encodings against its keys, as it is admitted.

    `replacements` counts, by name and by id, how often an adapter gave way to another.
    `is_cached` says whether the engine's encoder cache holds an identifier.
    """

    def __init__(
        self,
        config: Any,
        plan: Plan,
        keys: Keys,
        replacements: Counter[str | int],
        is_cached: Callable[[str], bool],
    ) -> None:
        self._keys, self._replacements = keys, replacements
        self._adapts_encoder = getattr(config.lora_config, "enable_tower_connector_lora", False)
        self._encodings = Encodings(is_cached)
        # No other request gets the pages that are only handed off, and the host's have own ids.
        apart = Rule.HANDOFF, Rule.HOST
        self._tables = {n: table for n, table in plan.tables.items() if table.rule not in apart}
        self._origins = Origins(self._tables)
        self._admitted: list[tuple[Any, Any, int | None, int]] = []
        self._local: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def match(self, request: Any, local: int) -> None:
        """Notes the engine's own hit for a request that is about to be given pages."""
        self._local[request] = local

    def admit(self, request: Any, blocks: Any, external: int) -> None:
        """Notes a request's pages. After a load it comes again with the same, and no match."""
        self._admitted.append((request, blocks, self._local.pop(request, None), external))

    def encoder_cache_reset(self) -> None:
        self._encodings.forget_before(self._keys.resets)

    def step(self, output: Any, request_of: Callable[[str], Any]) -> None:
        """Notes where the step's pages come from, in the order in which vLLM dealt them out."""
        admitted, self._admitted = self._admitted, []
        newcomers = {request.request_id for request, *_ in admitted}
        running = output.scheduled_cached_reqs
        for request_id, tables in zip(running.req_ids, running.new_block_ids, strict=True):
            if tables and request_id not in newcomers:
                origin = self._keys.inputs(request_of(request_id)).origin
                self._origins.fill((page for n in self._tables for page in tables[n]), origin)
        for source, target in getattr(output, "kv_cache_block_copies", None) or ():
            self._origins.copy(source, target)
        for admission in admitted:
            self._check(*admission)

    def _check(self, request: Any, blocks: Any, local: int | None, external: int) -> None:
        """Decides whether a request that has just been given pages may save them."""
        inputs, reused = self._keys.inputs(request), request.num_computed_tokens
        origin = self._origin(request, inputs)
        if local is not None:
            # Tokens past `local` are loaded, unless they are the engine's hit on part of a page.
            loads = request.status.name == "WAITING_FOR_REMOTE_KVS"
            if loads or reused - local >= self._origins.grid:
                reused = local
                inputs.foreign |= not external and origin != FIRST
            inputs.may_save = inputs.may_load
        if local is not None or len(inputs.encodings) < len(request.mm_features):
            inputs.encodings = self._use_encodings(request, inputs, local or 0)
        doubt = None
        if inputs.foreign:
            doubt = "foreign_kv"
        elif not all(encoding.sound for encoding in inputs.encodings):
            doubt = "stale_media"
        inputs.origin = self._origins.admit(blocks.blocks, reused, None if doubt else origin)
        if inputs.origin is None:
            self._keys.bypass(request, doubt or "stale_prefix", may_load=True)
        elif not (
            all(m.contents for m in inputs.media) or handoff_params.wants_remote_decode(request)
        ):
            self._keys.bypass(request, "unknown_media", may_load=True)

    def _origin(self, request: Any, inputs: Inputs) -> Origin | None:
        """The origin of the KV that a request computes from now on."""
        resets, lora = self._keys.resets, request.lora_request
        if not lora or lora.load_inplace:
            return None if lora else Origin(resets)
        unnamed = Origin(resets, lora.lora_int_id, self._replacements[lora.lora_int_id])
        if not inputs.adapter:
            return self._origins.by_id(unnamed)
        named = Origin(resets, inputs.adapter, self._replacements[inputs.adapter])
        self._origins.name(unnamed, named)
        return named

    def _use_encodings(self, request: Any, inputs: Inputs, local: int) -> list[Encoding]:
        adapter, resets = inputs.adapter if self._adapts_encoder else None, self._keys.resets
        # Items that were streamed in later have not been hashed.
        return [
            self._encodings.use(
                item.identifier,
                Encoding((contents, adapter), resets),
                local > item.mm_position.offset,
            )
            for item, contents in zip_longest(request.mm_features, inputs.contents)
        ]
