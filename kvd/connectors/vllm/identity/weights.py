"""Finds the files that vLLM loads from a checkpoint, so that their contents can name it."""

import contextlib
from pathlib import Path
from typing import Any

import huggingface_hub
from vllm import envs

from kvd.connectors.common import checkpoint
from kvd.connectors.common.checkpoint import INERT_FILES, SIDE_FILES, UnknownWeights
from kvd.connectors.common.digests import DigestCache

# The modules of models that choose weight files of their own, in other folders or repositories.
OWN_FILES = {
    "clef_flash",
    "clef_omni",
    "cosmos3",
    "cosmos3_edge",
    "d3",
    "fairseq2_llama",
    "flint",
    "hy_v4",
    "inkling2",
    "kimi_audio",
    "mimo_audio",
    "roberta",
    "ultravox",
}


def digest_cache() -> DigestCache:
    return DigestCache(Path(envs.VLLM_CACHE_ROOT), "VLLM_CACHE_ROOT")


def weights_digest(model: Any, load: Any, started_ns: int) -> str:
    """The digest of the weights that an engine, started at `started_ns`, has loaded."""
    source = model.model_weights or model.model
    try:
        folder = local_folder(source, model.revision, load.download_dir)
        files = _loaded_files(model, load, folder)
    except OSError as error:
        raise UnknownWeights(str(error)) from error
    if folder is None or not files:
        # Only the workers' nodes may have downloaded them.
        if commit := getattr(model.revision, "resolved", None):
            return commit
        raise UnknownWeights(f"this node has no weight files at {source}")
    # The Hub's files arrive during the start, and a commit pins them.
    since_ns = started_ns if Path(source).exists() else None
    return checkpoint.weights_digest(folder, files, digest_cache(), since_ns)


def side_files(model: Any) -> dict[str, str]:
    """The digests of a model's code and further settings, by file name."""
    found: dict[str, str] = {}
    for source in filter(None, dict.fromkeys([model.model, model.hf_config_path])):
        _download_side_files(source, model)
        if folder := local_folder(source, model.revision):
            found |= checkpoint.side_file_digests(folder, digest_cache())
    return found


def local_folder(source: str, revision: Any, cache: str | None = None) -> Path | None:
    """The folder itself, or the snapshot of a Hub repository, if this node has it."""
    if Path(source).exists():
        return Path(source) if Path(source).is_dir() else None
    if envs.VLLM_USE_MODELSCOPE:
        return None
    root = Path(cache or huggingface_hub.constants.HF_HUB_CACHE).expanduser()
    commit = getattr(revision, "resolved", None) or revision or "main"
    return checkpoint.hub_snapshot(root, source, commit)


def model_module(model: Any) -> str:
    """The name of the module that has a model's class."""
    entry = model.registry.models.get(model.architecture)
    if hasattr(entry, "model_cls"):
        return entry.model_cls.__module__
    return getattr(entry, "module_name", "vllm")  # its Transformers back end


def _download_side_files(source: str, model: Any) -> None:
    """Downloads the side files that vLLM left out, since a full copy must get the same name."""
    is_hub_id = not Path(source).exists() and not envs.VLLM_USE_MODELSCOPE
    if is_hub_id and not huggingface_hub.constants.HF_HUB_OFFLINE:
        with contextlib.suppress(Exception):  # those that shape the KV are here already
            huggingface_hub.snapshot_download(
                source,
                revision=model.revision,
                token=model.hf_token,
                allow_patterns=SIDE_FILES,
                ignore_patterns=["*/*", *INERT_FILES],
            )


def _loaded_files(model: Any, load: Any, folder: Path | None) -> list[Path]:
    """The files that the loader reads. A folder may hold the same weights in other formats."""
    from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER

    loader = _LOAD_FORMAT_TO_MODEL_LOADER[load.load_format]
    is_default = loader.__name__ == "DefaultModelLoader" and load.load_format != "npcache"
    if not is_default and loader.__name__ not in ("RunaiModelStreamerLoader", "ShardedStateLoader"):
        raise UnknownWeights(f"load_format={load.load_format!r} does not read the model's files")
    if OWN_FILES.intersection(model_module(model).split(".")):
        raise UnknownWeights(f"{model.architecture} chooses weight files of its own")
    if "pattern" in load.model_loader_extra_config:
        raise UnknownWeights("the loader has a pattern of its own for its files")
    if folder is None:
        return []
    if not is_default:
        return list(folder.rglob("*.safetensors"))
    try:
        files = loader(load)._prepare_weights(str(folder), None, None, True, None)[1]
    except RuntimeError:  # it found none
        return []
    return [Path(file) for file in files]
