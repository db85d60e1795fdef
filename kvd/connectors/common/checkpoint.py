"""Knows a checkpoint in the Hugging Face format by the contents of its files."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from kvd.connectors.common.digests import DigestCache, digest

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


class UnknownWeights(Exception):
    """Nothing that kvd can read says which weights an engine has. The message says why."""


def weights_digest(
    folder: Path, files: Sequence[Path], cache: DigestCache, loaded_since_ns: int | None
) -> str:
    """The digest of the weight `files` that an engine loaded from `folder`, wherever that is.

    Raises `UnknownWeights` if the checkpoint cannot be read, or has changed since the engine began
    to load it. Give None for that time if the files cannot change, as at a commit of the Hub.
    """
    try:
        names = [str(file.relative_to(folder)) for file in files]
        digests = sorted(zip(names, cache.digests(files), strict=True))
        if loaded_since_ns is not None:
            read = [*files, *folder.glob("config.json"), *_side_paths(folder)]
            if changed := next(_changed(read, loaded_since_ns), None):
                raise UnknownWeights(f"{changed} has changed since the engine began to start")
    except OSError as error:
        raise UnknownWeights(str(error)) from error
    return digest(digests).hex()


def side_file_digests(folder: Path, cache: DigestCache) -> dict[str, str]:
    """The digests of a model's code and further settings, by file name. Raises OSError.

    A file that this user may not read is left out, since the engine has not read it either.
    """
    files = [file for file in _side_paths(folder) if os.access(file, os.R_OK, effective_ids=True)]
    return dict(zip((file.name for file in files), cache.digests(files), strict=True))


def hub_snapshot(hub_cache: Path, repository: str, revision: str) -> Path | None:
    """The folder of a Hub repository at a branch, tag or commit, if this node has it."""
    root = hub_cache / "--".join(["models", *repository.split("/")])
    if (branch := root / "refs" / revision).is_file():
        revision = branch.read_text().strip()
    snapshot = root / "snapshots" / revision
    return snapshot if snapshot.is_dir() else None


def _side_paths(folder: Path) -> list[Path]:
    return sorted(
        file
        for pattern in SIDE_FILES
        for file in folder.glob(pattern)
        if file.is_file() and not any(fnmatch(file.name, inert) for inert in INERT_FILES)
    )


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
