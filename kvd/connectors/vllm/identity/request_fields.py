"""Every field of vLLM's request, classified by whether it shapes KV.

A field that is in neither set joins the key, unless it has its default value.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec
from vllm import SamplingParams
from vllm.v1.request import Request


class Fields(NamedTuple):
    shaping: frozenset[str]  # the key covers each, or the request bypasses kvd
    neutral: frozenset[str]


def _fields(shaping: str, neutral: str) -> Fields:
    return Fields(frozenset(shaping.split()), frozenset(neutral.split()))


_INPUTS = """prompt_token_ids prompt_embeds prompt_is_token_ids mm_features lora_request cache_salt
    resumable sampling_params pooling_params """
_ROUTING = """request_id arrival_time client_index priority trace_headers session_id kv_hints
    abort_immediately block_hashes """

FIELDS = {
    "Request": _fields(
        _INPUTS
        + """all_token_ids _all_token_ids output_token_ids _output_token_ids num_prompt_tokens
        streaming_queue kv_transfer_params""",
        _ROUTING
        + """status events stop_reason max_tokens structured_output_request ec_transfer_params
        kv_cache_report_mode mrope_position_delta _prompt_embeds_per_block_hashes _block_hasher
        num_output_placeholders num_output_placeholder_steps num_stale_output_tokens
        drop_stale_output num_in_flight_tokens next_decode_eligible_step last_sched_seq
        spec_token_ids num_computed_tokens is_prefill_chunk shared_prefix_boundary replay_start
        num_nans_in_logits num_preemptions prefill_stats spec_decode_metrics
        prefix_cache_hit_limit skip_reading_prefix_cache""",
    ),
    # It reaches the model only through the Request that is made from it.
    "EngineCoreRequest": _fields(
        _INPUTS,
        _ROUTING
        + "data_parallel_rank current_wave external_req_id reasoning_ended reasoning_parser_kwargs",
    ),
    # Sampling only chooses tokens, and keys cover the tokens that were chosen.
    "SamplingParams": _fields(
        "extra_args",
        """n presence_penalty frequency_penalty repetition_penalty temperature watermarking top_p
        top_k min_p seed stop stop_token_ids ignore_eos max_tokens min_tokens logprobs
        prompt_logprobs prompt_logprob_token_ids prompt_logprob_start logprob_token_ids
        flat_logprobs detokenize skip_special_tokens spaces_between_special_tokens
        include_stop_str_in_output output_kind stream_interval skip_clone output_text_buffer_length
        _eos_token_id _all_stop_token_ids _watermarking_skipped _stop_token_ids_set
        structured_outputs logit_bias allowed_token_ids bad_words _bad_words_token_ids
        _detokenize_logprobs skip_reading_prefix_cache thinking_token_budget repetition_detection
        routed_experts_prompt_start trace_decode_token_ids""",
    ),
    "PoolingParams": _fields(
        "extra_kwargs",
        """use_activation dimensions step_tag_id returned_token_ids task requires_token_ids
        skip_reading_prefix_cache late_interaction_params output_kind late_chunking_params""",
    ),
    "LoRARequest": _fields(
        "lora_name lora_int_id lora_path load_inplace is_3d_lora_weight tensorizer_config_dict",
        "base_model_name",
    ),
    "MultiModalFeatureSpec": _fields(
        "data modality identifier mm_position is_metadata_only", "mm_hash skip_mm_cache"
    ),
    "PlaceholderRange": _fields("offset length is_embed", ""),
    # Open dictionaries, which any model or plug-in may read.
    "extra_args": _fields("kv_transfer_params", "ec_transfer_params kv_cache_report_mode"),
    "extra_kwargs": _fields("", ""),
}


class Unkeyable(Exception):
    """Its argument names a field whose value no key can cover."""


def unknown_fields(request: Any) -> dict[str, Any]:
    """The unclassified fields that are set, by their paths. Raises `Unkeyable`."""
    found = {}
    for path, kind, part in _parts(request):
        for name, value in _set_fields(kind, part):
            try:
                json.dumps([name, value], sort_keys=True)
            except (TypeError, ValueError, RecursionError):
                raise Unkeyable(f"{path}.{name}") from None
            found[f"{path}.{name}"] = value
    return found


def _parts(request: Any) -> Iterator[tuple[str, str, Any]]:
    yield "request", "Request", request
    if sampling := request.sampling_params:
        yield "sampling_params", "SamplingParams", sampling
        yield "extra_args", "extra_args", sampling.extra_args or {}
    if pooling := request.pooling_params:
        yield "pooling_params", "PoolingParams", pooling
        yield "extra_kwargs", "extra_kwargs", pooling.extra_kwargs or {}
    if request.lora_request:
        yield "lora_request", "LoRARequest", request.lora_request
    for index, item in enumerate(request.mm_features):
        yield f"mm_features[{index}]", "MultiModalFeatureSpec", item
        yield f"mm_features[{index}].mm_position", "PlaceholderRange", item.mm_position


def _set_fields(kind: str, part: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(part, Mapping):
        values, defaults = part, {}
    elif kind == "Request":
        values, defaults = vars(part), _blank_request()
    else:
        defaults = _unknown_defaults(kind, type(part))  # type: ignore[arg-type]
        values = {name: getattr(part, name) for name in defaults}
    for name in values.keys() - FIELDS[kind].neutral - FIELDS[kind].shaping:
        value, default = values[name], defaults.get(name)
        # A tensor's comparison is no bool, and must not count as equal.
        if value is not default and (type(value) is type(default) and value == default) is not True:
            yield name, value


@cache
def _blank_request() -> dict[str, Any]:
    return vars(Request("", [0], SamplingParams(), None))


@cache
def _unknown_defaults(kind: str, cls: Any) -> dict[str, Any]:
    declared: Any = dataclasses.fields if dataclasses.is_dataclass(cls) else msgspec.structs.fields
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in declared(cls)
        if field.name not in FIELDS[kind].neutral | FIELDS[kind].shaping
    }
