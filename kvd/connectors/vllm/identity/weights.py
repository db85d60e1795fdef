"""Knows a checkpoint by the contents of the files that vLLM loads from it."""

import contextlib
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import huggingface_hub
from vllm import envs

from kvd.connectors.common.digests import digest, file_digests

# Beside config.json, these patterns hold a model's code and further settings, as of its media
# processor or its quantization.
SIDE_FILES = ["*.py", "*.json"]
# But not these. The name has config.json by its meaning, and the keys have the tokens.
INERT_FILES = [
    "config.json",
    "*.index.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "tekken.json",
    "chat_template.json",
    "trainer_state.json",
    "*_results.json",
    ".*",
]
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


class UnknownWeights(Exception):
    """Nothing that kvd can read says which weights an engine has. The message says why."""


def weights_digest(model: Any, load: Any, started_ns: int) -> str:
    """The digest of the weights that an engine, started at `started_ns`, has loaded."""
    source = model.model_weights or model.model
    try:
        folder = local_folder(source, model.revision, load.download_dir)
        files = _loaded_files(model, load, folder)
        if folder is None or not files:
            # Only the workers' nodes may have downloaded them.
            if commit := getattr(model.revision, "resolved", None):
                return commit
            raise UnknownWeights(f"this node has no weight files at {source}")
        names = [str(file.relative_to(folder)) for file in files]
        marks = sorted(zip(names, file_digests(files), strict=True))
        files += [*folder.glob("config.json"), *_side_paths(folder)]
        # The Hub's files arrive during the start, and a commit pins them.
        if Path(source).exists() and (changed := next(_changed(files, started_ns), None)):
            raise UnknownWeights(f"{changed} has changed since the engine began to start")
    except OSError as error:
        raise UnknownWeights(str(error)) from error
    return digest(marks).hex()


def side_files(model: Any) -> dict[str, str]:
    """The digests of a model's code and further settings, by file name."""
    found: dict[str, str] = {}
    for source in filter(None, dict.fromkeys([model.model, model.hf_config_path])):
        _download_side_files(source, model)
        folder = local_folder(source, model.revision)
        files = _side_paths(folder) if folder else []
        found.update(zip((file.name for file in files), file_digests(files), strict=True))
    return found


def local_folder(source: str, revision: Any, cache: str | None = None) -> Path | None:
    """The folder itself, or the snapshot of a Hub repository, if this node has it."""
    if Path(source).exists():
        return Path(source) if Path(source).is_dir() else None
    if envs.VLLM_USE_MODELSCOPE:
        return None
    root = Path(cache or huggingface_hub.constants.HF_HUB_CACHE).expanduser()
    repository = root / "--".join(["models", *source.split("/")])
    commit = getattr(revision, "resolved", None) or revision or "main"
    if (branch := repository / "refs" / commit).is_file():
        commit = branch.read_text().strip()
    snapshot = repository / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None


def model_module(model: Any) -> str:
    """The name of the module that has a model's class."""
    entry = model.registry.models.get(model.architecture)
    if hasattr(entry, "model_cls"):
        return entry.model_cls.__module__
    return getattr(entry, "module_name", "vllm")  # its Transformers back end


def _side_paths(folder: Path) -> list[Path]:
    return sorted(
        file
        for pattern in SIDE_FILES
        for file in folder.glob(pattern)
        if file.is_file() and not any(fnmatch(file.name, inert) for inert in INERT_FILES)
    )


def _download_side_files(source: str, model: Any) -> None:
    """vLLM downloads only those that it opens, and a full copy has to get the same name."""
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
    """Only those that the loader reads: a folder may hold the same weights in other formats."""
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


def _changed(files: list[Path], since_ns: int) -> Iterator[Path]:
    """What was written, or moved or linked into the files' paths: the engine may have the old."""
    for file in files:
        if file.stat().st_ctime_ns > since_ns:
            yield file
        for path in (file.absolute(), *file.absolute().parents):
            stat = path.lstat()
            # A new entry sets both of a folder's times, and a move only its ctime.
            was_moved = path == file.absolute().parent and stat.st_ctime_ns != stat.st_mtime_ns
            if stat.st_ctime_ns > since_ns and (path.is_symlink() or was_moved):
                yield path
