"""Finds the settings of an engine that shape its KV, or that kvd does not know and so may."""

import dataclasses
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo
from vllm import envs

from kvd.connectors.vllm.identity.classified import CONFIGURATIONS, ENVIRONMENT


class Findings(NamedTuple):
    """Settings that are not at their defaults, by dotted path."""

    shaping: dict[str, Any]
    unknown: dict[str, Any]


def survey(config: Any, path: str = "") -> Findings:
    """The settings of a configuration, and of those nested in it, that have to join a name."""
    found = Findings({}, {})
    for field in dataclasses.fields(config):
        verdict, value = verdict_on(type(config), field.name), getattr(config, field.name, None)
        if verdict == "harmless" and dataclasses.is_dataclass(value):
            _join(found, survey(value, f"{path}{field.name}."))
        elif verdict in ("shapes", None) and plain(value) != plain(_default(field)):
            (found.shaping if verdict else found.unknown)[path + field.name] = plain(value)
    return found


def survey_environment() -> Findings:
    """The environment variables of vLLM that have to join a name."""
    found = Findings({}, {})
    for name, read in envs.environment_variables.items():
        verdict = ENVIRONMENT.verdict(name.removeprefix("VLLM_"))
        if verdict in ("shapes", None) and name in os.environ:
            value, text = plain(read()), os.environ.pop(name)
            try:
                default = plain(read())
            finally:
                os.environ[name] = text
            if value != default:
                (found.shaping if verdict else found.unknown)[name] = value
    return found


def verdict_on(configuration: type, field: str) -> str | None:
    """The list that has the field, if any. A plugin's subclass inherits the verdicts of vLLM's."""
    lists = (CONFIGURATIONS.get(base.__name__) for base in configuration.__mro__)
    return next(filter(None, (entry.verdict(field) for entry in lists if entry)), None)


def plain(value: Any) -> Any:
    """A value as JSON that is the same in every process, if the value is."""
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: plain(getattr(value, f.name, None)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    # The text of a large array leaves most of it out.
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _default(field: dataclasses.Field) -> Any:
    if isinstance(field.default, FieldInfo):
        return field.default.get_default(call_default_factory=True, validated_data={})
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return field.default


def _join(found: Findings, more: Findings) -> None:
    found.shaping.update(more.shaping)
    found.unknown.update(more.unknown)
