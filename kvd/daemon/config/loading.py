"""Reads the settings: flags over KVD_* variables over one TOML file."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

import webencodings
from pydantic import ValidationError

from kvd.daemon.config.settings import Settings
from kvd.daemon.config.tenants import check_tenants
from kvd.errors import InvalidRequest
from kvd.system.units import nearest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger(__name__)

_TABLES = "tenants"  # the one setting that only the file can give
_FIELDS = {name: field for name, field in Settings.model_fields.items() if name != _TABLES}
_MAX_FILE = 1 << 20
_UNQUOTED = re.compile(r"""^[^"'\n]*""", re.MULTILINE)
# By the type of pydantic's error. Any other keeps pydantic's own words.
_CURES = {
    "value_error": "{error}",
    "bool_parsing": "give true or false",
    "int_parsing": "give a whole number",
    "float_parsing": "give a number",
    "string_pattern_mismatch": "give one of the following",
    "string_type": "give some text; in the file, in quotes",
}

# A setting's name, its value as given, and where it was given.
_Given = tuple[str, Any, str]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file with any of these settings")
    for name, field in _FIELDS.items():
        text, default = field.description or "", field.default
        options: dict[str, Any] = {"metavar": "VALUE"}
        if get_origin(field.annotation) is Literal:
            options = {"metavar": "|".join(get_args(field.annotation))}
        elif field.annotation is bool:
            options = {"metavar": "true|false", "nargs": "?", "const": "true"}
        elif get_origin(field.annotation) is tuple:
            options["action"], default = "append", ",".join(default)
        if default and not field.default_factory:
            text += f" (default: {default})"
        parser.add_argument(_flag(name), help=text.replace("%", "%%"), **options)


def load(arguments: argparse.Namespace, environment: Mapping[str, str] = os.environ) -> Settings:
    """The settings. Every value is checked, even one that another overrides."""
    path = environment.get("KVD_CONFIG") if arguments.config is None else arguments.config
    flags = [(n, v, _flag(n)) for n in _FIELDS if (v := getattr(arguments, n)) is not None]
    values = {}
    for name, value, origin in (*_in_file(path), *_in_environment(environment), *flags):
        try:
            Settings(**{name: value})
        except ValidationError as error:
            fault = error.errors()[0]
            cure = _CURES.get(fault["type"], "{msg}").format(**fault, **fault.get("ctx", {}))
            if name == _TABLES:
                raise InvalidRequest(f"{origin}: {cure}") from None
            is_flag = origin == _flag(name)
            typed = ",".join(value) if is_flag and isinstance(value, list) else value
            shown = f" is {typed!r}" if _FIELDS[name].repr else ""  # else it may be a secret
            raise InvalidRequest(f"{origin}{shown}: {cure}. {_FIELDS[name].description}") from None
        values[name] = value
    settings = Settings(**values)
    check_tenants(settings.tenants, settings.socket, settings.pool_size)
    return settings


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _in_environment(environment: Mapping[str, str]) -> Iterator[_Given]:
    names = {f"KVD_{name.upper()}": name for name in _FIELDS}
    for variable, value in environment.items():
        if name := names.get(variable):
            if value.strip() or _FIELDS[name].default == "":
                yield name, value, variable
        # Only near misses are reported: Kubernetes and the client have KVD_ names of their own.
        elif variable[:4].upper() == "KVD_" and (
            meant := nearest(variable[4:].lower(), _FIELDS, 0.8)
        ):
            log.warning("%s is no setting; did you mean KVD_%s?", variable, meant.upper())


def _in_file(path: str | None) -> Iterator[_Given]:
    for key, value in (_read(path) if path else {}).items():
        if key == _TABLES:
            yield key, value, f"{key} in {path}"
            continue
        if nearest(key.lower(), [_TABLES], 0.8):
            raise InvalidRequest(f"{path} has {key!r}; write [{_TABLES}.NAME] for each tenant")
        if isinstance(value, dict):
            inner = next(iter(value), "")
            meant = inner if inner in _FIELDS else nearest(f"{key}_{inner}", _FIELDS)
            raise InvalidRequest(
                f"{path} has a table [{key}], and only tenants have tables; "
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
    text, _ = webencodings.decode(data, "utf-8", errors="replace")  # it heeds a byte order mark
    text = re.sub(r"\r\n?", "\n", text)
    try:
        # Text from a web page has no-break spaces. Those in a quoted value are left as they are.
        return tomllib.loads(_UNQUOTED.sub(lambda start: start[0].replace("\xa0", " "), text))
    except ValueError as error:
        raise InvalidRequest(
            f"{path} is not TOML: {error}; write one setting a line, with text in quotes, as in "
            'pool_size = "64GiB", and true or false in lower case; save it as UTF-8'
        ) from None
