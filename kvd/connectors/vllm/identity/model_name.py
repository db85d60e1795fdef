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
from kvd.connectors.common.families import Untested, plain_config
from kvd.connectors.common.logs import log
from kvd.connectors.common.name_parts import NameParts
from kvd.connectors.vllm.compat import without_dp_rank
from kvd.connectors.vllm.identity.fields import plain, survey, survey_environment
from kvd.connectors.vllm.identity.release import is_tested, release
from kvd.connectors.vllm.identity.weights import (
    digest_cache,
    model_module,
    side_files,
    weights_digest,
)
from kvd.connectors.vllm.settings import Settings
from kvd.geometry.model import dtype_name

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


def name_parts(
    config: Any, settings: Settings, copies: Iterable[str | None] = (), packed: bool = False
) -> NameParts:
    """What names an engine's blocks. The log says whether that holds for other releases.

    `copies` has each rank's `weights_on_node`, in the ranks' order. `packed` says that some pages
    are not plain rows.
    """
    model = config.model_config
    weights = settings.revision or _weights(model, config.load_config, config)
    own = _code_and_files(model, config)
    files = own.pop("files", {})
    own |= _model_settings(model) | _engine_settings(config, settings.revision)
    if set(copies := list(copies)) - {None, weights}:
        log.warning("kvd: this engine's nodes have different weights; copy the model again")
        own["copies"] = copies
    # Only what is there joins, so that a longer list leaves other engines' names as they are.
    if own := _given(own):
        log.info("kvd: the model's name also covers %s", own)
    untested = list(own) + ["packed pages or recurrent state"] * packed
    try:
        shape = _plain_config(model, files)
    except Untested as what:
        shape, untested = _written_config(model), [str(what), *untested]
        own |= _given(_config_changes(model))
    engine = {"name": "vLLM", **own} if untested else None
    if settings.share_across_engines:
        log.warning("kvd: the model's name leaves out the engine, as share_across_engines is true")
        engine = own or None
    elif _keeps_release(settings, untested):
        engine = {"name": release(), **own}
    return NameParts(model.architecture, weights, shape, dtype_name(model.dtype), files, engine)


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


def _keeps_release(settings: Settings, untested: list[str]) -> bool:
    """Whether the name must have the engine's release. Logs which it is, and why."""
    if not is_tested():
        untested = [f"vLLM {vllm.__version__}", *untested]
    wanted, what = settings.share_across_releases, ", ".join(untested)
    if wanted is False:
        log.info("kvd: the model's name has %s, as share_across_releases is false", release())
    elif not untested:
        log.info("kvd: the model has its shared name, which outlasts an upgrade of vLLM")
    elif wanted:
        log.warning(
            "kvd: the model's name leaves out vLLM's release, as share_across_releases is true. "
            "No test of kvd shows that releases write the same KV with %r. If they do not, answers "
            'are wrong: try each new release with "verify": 1, where that compares its pages',
            what,
        )
    else:
        log.info(
            "kvd: the model's name has %s, so other releases share no blocks or hand-offs with "
            "this engine. No test of kvd shows that releases write the same KV with %r. If you "
            'know that yours do, set "share_across_releases": true on old engines and new. That '
            "renames the model, so the cache may start empty once",
            release(),
            what,
        )
    return bool(untested) if wanted is None else not wanted


def _plain_config(model: Any, files: dict[str, str]) -> dict[str, Any]:
    """Raises `Untested` for any but a tested family, as vLLM runs it by default."""
    if model.model_impl != "auto":
        raise Untested(f"model_impl={model.model_impl}")
    if callable(model.hf_overrides):
        raise Untested("a function as hf_overrides")
    if "params.json" in files:  # vLLM prefers it to config.json, and permutes such weights
        raise Untested("Mistral's own checkpoint format")
    written = [*_written_config(model), *(model.hf_overrides or ())]
    return plain_config(model.architecture, written, model.hf_config.to_dict())


def _config_changes(model: Any) -> dict[str, Any]:
    """What makes a model run with something else than its config.json says."""
    rope = str(getattr(model.hf_text_config, "rope_parameters", ""))
    overrides = model.hf_overrides
    return {
        "overrides": _resolved_config(model) if callable(overrides) else overrides,
        "model_impl": model.model_impl != "auto" and model.model_impl,
        "no_window": model.disable_sliding_window,
        # These kinds of RoPE rotate every key by an amount that depends on the longest context.
        "context": model.max_model_len if "longrope" in rope or "dynamic" in rope else None,
    }


def _model_settings(model: Any) -> dict[str, Any]:
    multimodal = model.multimodal_config
    return {
        "quantization": model.quantization,
        "quantization_config": plain(getattr(model, "quantization_config", None)),
        "code_revision": model.code_revision,
        "mm_processor_kwargs": multimodal and multimodal.mm_processor_kwargs,
        "video_pruning_rate": multimodal and multimodal.video_pruning_rate,
    }


def _draft(config: Any, revision: str | None) -> dict[str, Any] | None:
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft is None or draft is config.model_config:
        return None
    load = getattr(config.speculative_config, "draft_load_config", None) or config.load_config
    # vLLM overrides a draft's configuration with a function of its own, which has no name.
    changes = _config_changes(draft) | {"overrides": None}
    return {
        "weights": revision or _weights(draft, load, config),
        "config": digest(_written_config(draft)).hex(),
        "dtype": dtype_name(draft.dtype),
        # No file has these: one checkpoint may hold two drafters, and the user picks the layers.
        "architecture": draft.architecture,
        "reads": getattr(draft.hf_config, "eagle_aux_hidden_state_layer_ids", None),
    } | _given(changes | _model_settings(draft) | _code_and_files(draft, config))


def _given(facts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in facts.items() if value}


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


def _engine_settings(config: Any, revision: str | None) -> dict[str, Any]:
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
    worker, kv_dtype = config.parallel_config.worker_cls, config.cache_config.cache_dtype
    return {
        "kv_dtype": kv_dtype not in ("auto", dtype_name(config.model_config.dtype)) and kv_dtype,
        # "fp8" is another format on some devices.
        "fp8": "fp8" in kv_dtype and dtype_name(current_platform.fp8_dtype()),
        "dummy": config.load_config.load_format == "dummy",
        "draft": _draft(config, revision),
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
        return {"launch": without_dp_rank(config.instance_id)}
    has_code = "auto_map" in _written_config(model) or any(n.endswith(".py") for n in files)
    return {
        "files": files,
        "remote_code": has_code and model.trust_remote_code,
        "model_class": _foreign_code(model_module(model)),
        "encoder_scales": scales,
    }


def _foreign_code(module: str) -> list[str] | None:
    """The name and the digest of a module that vLLM's version does not stand for."""
    if module.partition(".")[0] == "vllm":
        return None
    try:
        origin = getattr(importlib.util.find_spec(module), "origin", None)
        return [module, *digest_cache().digests([Path(origin)] if origin else [])]
    except (ImportError, ValueError, OSError):  # it has no file on this node
        return [module]
