"""Names a model's weights and all the settings that change its KV, but not its parallel layout."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import vllm
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from kvd.connectors.common.checkpoint import UnknownWeights
from kvd.connectors.common.digests import digest
from kvd.connectors.common.logs import log
from kvd.connectors.vllm.compat import without_dp_rank
from kvd.connectors.vllm.identity.fields import plain, survey, survey_environment
from kvd.connectors.vllm.identity.weights import (
    digest_cache,
    model_module,
    side_files,
    weights_digest,
)

# The entries of `additional_config` with which vLLM only chooses kernels.
KERNEL_CHOICES = {
    "decode_backend",
    "gdn_prefill_backend",
    "kda_decode_backend",
    "kda_prefill_backend",
    "kda_prefill_checkpoint",
    "kda_prefill_conv",
    "kda_spec_decode_backend",
}


def weights_on_node(config: Any, revision: str | None) -> str | None:
    """The digest of a worker's copy of the weights, if that may not be the scheduler's copy."""
    parallel = config.parallel_config
    if revision or not (parallel.nnodes > 1 or parallel.use_ray):
        return None
    return _weights(config.model_config, config.load_config, config)


def model_name(config: Any, revision: str | None, copies: Iterable[str | None] = ()) -> str:
    """The name under which an engine's blocks are stored. `revision` stands for the weights.

    `copies` has each rank's `weights_on_node`, in the ranks' order.
    """
    model, cache = config.model_config, config.cache_config
    overrides = model.hf_overrides
    facts = {
        "weights": revision or _weights(model, config.load_config, config),
        "config": _settings(model),
        "overrides": _resolved_config(model) if callable(overrides) else overrides,
        # A version may permute a model's keys and queries alike, and so change its KV.
        "vllm": vllm.__version__,
        "kv_dtype": cache.cache_dtype,
        # "fp8" is another format on some devices.
        "fp8": current_platform.fp8_dtype() if "fp8" in cache.cache_dtype else None,
        "dummy": config.load_config.load_format == "dummy",
    }
    unusual = _unusual_settings(config) | _code_and_files(model, config)
    if set(copies := list(copies)) - {None, facts["weights"]}:
        log.warning("kvd: this engine's nodes have different weights; copy the model again")
        unusual["copies"] = copies
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft is not None and draft is not model:
        load = getattr(config.speculative_config, "draft_load_config", None) or config.load_config
        facts["draft"] = [revision or _weights(draft, load, config), _settings(draft)]
        unusual["draft"] = _code_and_files(draft, config)
    # Only what is there joins, so that a longer list leaves other engines' names as they are.
    if unusual := {key: value for key, value in unusual.items() if value}:
        facts["unusual"] = unusual
        log.info("kvd: the model's name also covers %s", unusual)
    return f"{model.architecture}@{digest(facts).hex()[:32]}"


def starts_private(config: Any, revision: str | None) -> bool:
    """Whether an engine's weights may be others than its name says, from its first request on."""
    return config.weight_transfer_config is not None and not revision


def adapter_settings(config: Any) -> dict[str, Any]:
    """What in an engine's `lora_config` shapes an adapter's KV. Empty at the defaults."""
    if (lora := config.lora_config) is None:
        return {}
    found = survey(lora)
    facts = found.shaping | found.unknown
    if "target_modules" in facts:
        facts["target_modules"] = sorted(set(facts["target_modules"]))
    if lora.lora_dtype not in ("auto", config.model_config.dtype):
        facts["lora_dtype"] = str(lora.lora_dtype).removeprefix("torch.")
    return facts


def _weights(model: Any, load: Any, config: Any) -> str:
    launch = without_dp_rank(config.instance_id)
    try:
        if not launch.isdecimal():  # vLLM makes it of the time at which the engine was configured
            raise UnknownWeights(f"the instance_id {launch!r} does not say when the engine started")
        return weights_digest(model, load, started_ns=int(launch))
    except UnknownWeights as cause:
        log.warning(
            "kvd: the weights are unknown, since %s. So this engine shares no blocks with others, "
            'nor with its next run. Name them with "revision" in kv_connector_extra_config.',
            cause,
        )
        return launch


def _settings(model: Any) -> dict[str, Any]:
    rope = str(getattr(model.hf_text_config, "rope_parameters", ""))
    multimodal = model.multimodal_config
    return {
        "hf_config": _written_config(model),
        "implementation": model.using_transformers_backend(),
        "dtype": model.dtype,
        "quantization": [model.quantization, getattr(model, "quantization_config", None)],
        "code": model.code_revision,
        "no_window": model.disable_sliding_window,
        # These kinds of RoPE rotate every key by an amount that depends on the longest context.
        "context": model.max_model_len if "longrope" in rope or "dynamic" in rope else None,
        "multimodal": multimodal
        and [multimodal.mm_processor_kwargs, multimodal.video_pruning_rate],
    }


def _written_config(model: Any) -> Any:
    """config.json as written: a model that loads in this process may edit `hf_config`."""
    source = model.hf_config_path or model.model
    written = get_hf_file_to_dict("config.json", source, model.revision or "main")
    return written or _resolved_config(model)


def _resolved_config(model: Any) -> Any:
    """`hf_config`, without the path that it came from."""

    def pathless(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: pathless(item) for key, item in value.items() if key != "_name_or_path"}

    return pathless(model.hf_config.to_dict())


def _unusual_settings(config: Any) -> dict[str, Any]:
    fields, environment = survey(config), survey_environment()
    if unknown := fields.unknown | environment.unknown:
        log.warning(
            "kvd does not know vLLM's settings %s, so this engine shares blocks only with those "
            "that have the same values. A newer kvd may know them.",
            sorted(unknown),
        )
    additional = plain(config.additional_config)
    if isinstance(additional, dict):
        additional = {key: additional[key] for key in additional.keys() - KERNEL_CHOICES}
    worker = config.parallel_config.worker_cls
    return {
        "settings": fields.shaping | environment.shaping | unknown,
        "additional_config": additional,
        "worker": worker != "auto" and _foreign_code(worker.rpartition(".")[0]),
    }


def _code_and_files(model: Any, config: Any) -> dict[str, Any]:
    scales = getattr(model.multimodal_config, "mm_encoder_fp8_scale_path", None)
    try:
        files, scales = side_files(model), scales and digest_cache().digests([Path(scales)])
    except OSError as error:
        log.warning(
            "kvd: one of the model's files could not be read (%s), so this engine shares no blocks "
            "with others. Start it again once the file can be read.",
            error,
        )
        return {"files": without_dp_rank(config.instance_id)}
    has_code = "auto_map" in _written_config(model) or any(n.endswith(".py") for n in files)
    facts = {
        "files": files,
        "remote_code": has_code and model.trust_remote_code,
        "model_class": _foreign_code(model_module(model)),
        "encoder_scales": scales,
    }
    return {key: value for key, value in facts.items() if value}


def _foreign_code(module: str) -> list[str] | None:
    """The name and the digest of a module that vLLM's version does not stand for."""
    if module.partition(".")[0] == "vllm":
        return None
    try:
        origin = getattr(importlib.util.find_spec(module), "origin", None)
        return [module, *digest_cache().digests([Path(origin)] if origin else [])]
    except (ImportError, ValueError, OSError):  # it has no file on this node
        return [module]
