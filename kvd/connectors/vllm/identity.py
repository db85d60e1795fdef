"""Names a model's weights and all the settings that change its KV, but not its parallel layout."""

import hashlib
import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import vllm
from vllm.platforms import current_platform
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from kvd.connectors.vllm.settings import log

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
# Hashing this much takes about a second. Larger weights are known by their files' sizes and times.
HASH_IN_FULL = 1 << 30
MIB = 1 << 20


def digest(value: Any) -> bytes:
    """JSON quotes and delimits each field, so no value can pose as another."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).digest()


def model_name(config: Any, revision: str | None) -> str:
    model, cache = config.model_config, config.cache_config
    overrides = model.hf_overrides
    facts = {
        "weights": revision or _weights(model, config),
        "config": _settings(model),
        "overrides": model.hf_config.to_dict() if callable(overrides) else overrides,
        # A release may permute a model's keys and queries alike, and so change its KV.
        "vllm": vllm.__version__,
        "kv_dtype": cache.cache_dtype,
        # "fp8" is another format on some devices.
        "fp8": current_platform.fp8_dtype() if "fp8" in cache.cache_dtype else None,
        "dummy": config.load_config.load_format == "dummy",
    }
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft is not None and draft is not model:
        facts["draft"] = [revision or _weights(draft, config), _settings(draft)]
    return f"{model.architecture}@{digest(facts).hex()[:32]}"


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
    """From its file, since a model that loads in the scheduler's process may edit `hf_config`."""
    source = model.hf_config_path or model.model
    written = get_hf_file_to_dict("config.json", source, model.revision or "main")
    return written or model.hf_config.to_dict()


def _weights(model: Any, config: Any) -> str:
    source = model.model_weights or model.model
    if found := fingerprint(source) or _hub_commit(source, model.revision):
        return found
    if config.load_config.load_format == "dummy":
        return "dummy"
    log.warning(
        "kvd: the revision of the weights at %s is unknown, so this engine shares no blocks with "
        'others, nor with its next run. Name them with "revision" in kv_connector_extra_config.',
        source,
    )
    return config.instance_id


def _hub_commit(repository: str, revision: Any) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    if commit := getattr(revision, "resolved", None):
        return commit
    try:
        path = try_to_load_from_cache(repository, "config.json", revision=revision)
    except ValueError:  # no repository's name
        return None
    return Path(path).parent.name if isinstance(path, str) else None


def fingerprint(location: str) -> str | None:
    """Changes when the weights in a file or a directory do. None if there are none."""
    path = Path(location).expanduser()
    try:
        files = [path] if path.is_file() else sorted(path.iterdir())
        found = {
            file: file.stat()
            for file in files
            if file.suffix in WEIGHT_SUFFIXES or file.name == "adapter_config.json"
        }
        in_full = sum(stat.st_size for stat in found.values()) <= HASH_IN_FULL
        marks = [
            (file.name, _mark(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, in_full))
            for file, stat in found.items()
        ]
    except OSError:
        return None
    return digest(marks).hex() if marks else None


@lru_cache(4096)
def _mark(file: Path, size: int, modified: int, changed: int, in_full: bool) -> str:
    """`changed` is there to outdate this function's cache."""
    state = hashlib.sha256(b"" if in_full else f"{size} {modified // 10**9}".encode())
    # The samples tell files apart where an image's build has given them all one time.
    offsets = range(0, size, MIB if in_full else max(size // 16, MIB))
    with file.open("rb") as source:
        for offset in offsets:
            state.update(os.pread(source.fileno(), MIB if in_full else 4096, offset))
    return state.hexdigest()
