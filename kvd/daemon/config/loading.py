"""Reads the settings: flags over KVD_* variables over one TOML file."""

import argparse
import codecs
import logging
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, fields
from typing import Any

from kvd.daemon.config.settings import Settings
from kvd.errors import InvalidRequest
from kvd.peer.directory.settings import endpoint_of
from kvd.system.units import nearest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger(__name__)

_FIELDS = {field.name: field for field in fields(Settings)}
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_MAX_FILE = 1 << 20
_UNQUOTED = re.compile(r"""^[^"'\n]*""", re.MULTILINE)

# A setting's name, its value as given, and where it was given.
_Given = tuple[str, Any, str]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings")
    # The daemon's own settings come before those that it inherits.
    for field in sorted(_FIELDS.values(), key=lambda f: f.name not in Settings.__annotations__):
        text = field.metadata["help"]
        if field.default not in (MISSING, "", ()):
            text += f" (default: {_shown(field.default)})"
        options: dict[str, Any] = {"metavar": "|".join(field.metadata.get("choices", ["VALUE"]))}
        if field.type is bool:
            options = {"nargs": "?", "const": "true", "metavar": "true|false"}
        elif field.type == tuple[str, ...]:
            options["action"] = "append"
        parser.add_argument(_flag(field.name), help=text.replace("%", "%%"), **options)


def load(arguments: argparse.Namespace, environment: Mapping[str, str] = os.environ) -> Settings:
    path = environment.get("KVD_CONFIG") if arguments.config is None else arguments.config
    flags = [(name, getattr(arguments, name), _flag(name)) for name in _FIELDS]
    values = {}
    for name, value, origin in (*_in_file(path), *_in_environment(environment), *flags):
        if value is None:
            continue
        try:
            values[name] = _parse(_FIELDS[name], value)
        except ValueError as error:
            shown = f" is {value!r}" if _FIELDS[name].repr else ""  # else it may be a secret
            raise InvalidRequest(f"{origin}{shown}: {error}") from None
    return Settings(**values)


def check_peers(settings: Settings) -> None:
    """What the cluster would refuse later, after the pool has been faulted in."""
    from kvd.peer.access import Access  # it loads gRPC

    Access(settings)
    if settings.directory:
        endpoint_of(settings)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _in_environment(environment: Mapping[str, str]) -> Iterator[_Given]:
    known = {f"KVD_{name.upper()}": field for name, field in _FIELDS.items()}
    for variable, value in environment.items():
        if field := known.get(variable):
            if value.strip() or field.default in ("", ()):
                yield field.name, value, variable
        # Only near misses are reported: Kubernetes and the client have KVD_ names of their own.
        elif variable.startswith("KVD_") and (meant := nearest(variable[4:].lower(), _FIELDS, 0.8)):
            log.warning("%s is no setting; did you mean KVD_%s?", variable, meant.upper())


def _in_file(path: str | None) -> Iterator[_Given]:
    for key, value in (_read(path) if path else {}).items():
        if isinstance(value, dict):
            inner = next(iter(value), "")
            meant = inner if inner in _FIELDS else nearest(f"{key}_{inner}", _FIELDS)
            raise InvalidRequest(
                f"{path} has a table [{key}], and kvd's settings have none; "
                f"write each at the top level, as in {meant} = ..."
            )
        if key not in _FIELDS:
            meant = nearest(key.lower(), _FIELDS)
            raise InvalidRequest(f"{path} has the unknown key {key!r}; did you mean {meant}?")
        yield key, value, f"{key} in {path}"


def _read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path} ({error.strerror}); check --config") from None
    if len(data) > _MAX_FILE:
        raise InvalidRequest(f"{path} is too large for a file of settings; check --config")
    try:
        text = re.sub(r"\r\n?", "\n", _decoded(data))
        # Text from a web page has no-break spaces. Those in a quoted value are left as they are.
        return tomllib.loads(_UNQUOTED.sub(lambda start: start[0].replace("\xa0", " "), text))
    except ValueError as error:
        raise InvalidRequest(
            f'{path} is not TOML: {error}; write one setting a line, as in pool_size = "64GiB"'
        ) from None


def _decoded(data: bytes) -> str:
    """Windows saves with a byte order mark, in UTF-16, or in its own code page."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    return data.decode("utf-8-sig", "replace")


def _parse(field: "Field[Any]", value: Any) -> Any:
    if field.type == tuple[str, ...]:
        items = value if isinstance(value, list) else [value]
        return tuple(filter(None, (part.strip() for i in items for part in _text(i).split(","))))
    text = _text(value)
    if parse := field.metadata.get("parse"):
        return parse(text)
    if choices := field.metadata.get("choices"):
        if chosen := [choice for choice in choices if choice.lower() == text.lower()]:
            return chosen[0]
        raise ValueError(f"give one of {', '.join(choices)}")
    if field.type is bool:
        if text.lower() not in _TRUE + _FALSE:
            raise ValueError("give true or false")
        return text.lower() in _TRUE
    if field.type is str:
        if not isinstance(value, str) or (not text and field.default != ""):
            raise ValueError("give some text; in the file, in quotes")
        return text
    try:
        if math.isfinite(number := int(text) if field.type is int else float(text)):
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError("give a whole number" if field.type is int else "give a number")


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("give one value: text, a number, true or false")
    text = _shown(value).strip()
    if "\ufffd" in text or "\0" in text:
        raise ValueError("it has bytes that are not text; save the file as UTF-8")
    return text
