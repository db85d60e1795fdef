"""Puts a model's identity into words, for `kvd status`. No block's name depends on it."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import kvd
from kvd.connectors.common.digests import digest
from kvd.connectors.common.name_parts import NameParts
from kvd.protocol.hits import MAX_PARTS, MAX_TEXT
from kvd.system.units import plain

_DIGEST = re.compile("[0-9a-f]{64}")
# Offline, vLLM knows a Hub model only by its folder in the Hub's cache.
_SNAPSHOT = re.compile(".*/models--([^/]+)/snapshots/[0-9a-f]{40}/?")
_SECRET = re.compile("key|token|secret|passw|credential", re.IGNORECASE)


class Description(NamedTuple):
    title: str  # the name that the user gave
    parts: dict[str, str]


def describe(title: str, name: NameParts, model: kvd.Model) -> Description:
    """Whatever makes two models' names differ shows in a part."""
    engine = dict(name.engine or {})
    parts = {
        "architecture": name.architecture,
        "weights": name.weights,
        "dtype": name.dtype,
        "engine format": f"{engine.pop('name', 'shared')}, format {name.format}",
    }
    if notes := model.name.removeprefix(name.name).lstrip("#"):
        parts["layers' scales and pages"] = notes
    details = [*_leaves("engine", engine), *_leaves("config", name.config)]
    details += _leaves("files", name.files)
    if len(details) > (room := MAX_PARTS - len(parts) - 1):
        details[room:] = [("further settings", digest(details[room:]).hex())]
    texts = {_short(part): _short(value) for part, value in (*parts.items(), *details)}
    if snapshot := _SNAPSHOT.fullmatch(title):
        title = snapshot[1].replace("--", "/")
    return Description(plain(title, MAX_TEXT), texts)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key in sorted(value, key=str):
            yield from _leaves(f"{path}.{key}", value[key])
    elif not isinstance(value, str):
        yield path, json.dumps(value, sort_keys=True, default=repr)
    else:  # settings that kvd does not know are here too, and others may read the status
        yield path, digest(value).hex() if _SECRET.search(path) else value


def _short(text: str) -> str:
    if _DIGEST.fullmatch(text):
        return text[:16]
    if len(text := plain(text)) <= MAX_TEXT:
        return text
    return f"{text[:80]}... ({digest(text).hex()[:16]})"
