"""Names machine code after all that went into it, so that stale code is never found.

That is the files of the functions that it can reach, the values of the constants that they name,
its arguments' kinds, and this package. No version of Python or of a library changes the name.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator
from enum import Enum, EnumMeta
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np


@cache
def _file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


# An entry reads objects' fields, which lie behind a header of this size.
_COMMON = [sys.platform, str(object.__basicsize__)]
_COMMON += [_file(str(path)) for path in sorted(Path(__file__).parent.glob("*.py"))]


def note_source(function: Callable[..., Any]) -> None:
    """Read a function's file as it is imported: an upgrade may replace it before the first call."""
    _file(function.__code__.co_filename)


def of(function: Callable[..., Any], kind: Any) -> str:
    """The fingerprint of `function`, compiled for arguments of a kind."""
    facts, reached = [*_COMMON, _text(kind, [])], [function]
    for each in reached:  # which grows
        own, callees = _facts(each)
        facts.append(own)
        reached += [callee for callee in callees if callee not in reached]
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()[:32]


@cache
def _facts(function: FunctionType) -> tuple[str, list[FunctionType]]:
    """What a function is made of, and the functions that it names."""
    code = function.__code__
    values = dict(_named(function.__globals__, sorted(set(_names(code))), ()))
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    values.update(zip(code.co_freevars, cells, strict=True), __defaults__=function.__defaults__)
    callees: list[FunctionType] = []
    texts = [f"{name}={text}" for name, v in values.items() if (text := _text(v, callees))]
    facts = " ".join([_file(code.co_filename), function.__qualname__, *texts])
    return facts, list(dict.fromkeys(callees))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _named(
    scope: dict[str, Any], names: list[str], within: tuple[ModuleType, ...]
) -> Iterator[tuple[str, Any]]:
    """Whatever the names may stand for, as globals or as the attributes of modules."""
    for name in names:
        value = scope.get(name)
        if not isinstance(value, ModuleType):
            yield name, value
        elif value not in within and not _is_library(value.__name__):
            for attribute, found in _named(vars(value), names, (*within, value)):
                yield f"{name}.{attribute}", found


def _is_library(module: str) -> bool:
    """Whether the compiler gives meaning to a module's names. They differ between its versions."""
    return module.partition(".")[0] in ("builtins", "llvmlite", "numba", "numpy")


def _text(value: Any, callees: list[FunctionType]) -> str:
    """A constant as text, or "" if compiled code cannot hold it. Functions join `callees`."""
    value = getattr(value, "__wrapped__", value)
    if isinstance(value, Enum):
        return _text(value.value, callees)
    if isinstance(value, np.ndarray | np.generic):
        return f"{_text(value.dtype, callees)}{value.shape}{value.tobytes().hex()}"
    if isinstance(value, int | float | complex | str | bytes | slice | range):
        return repr(value)
    if isinstance(value, np.dtype):
        parts = value.subdtype or list((value.fields or {}).items())
        return f"{value.str}{value.isalignedstruct}{_text(parts, callees)}"
    if isinstance(value, tuple | list):
        items = ",".join(_text(item, callees) for item in value)
        return f"{getattr(value, '_fields', '')}({items})"
    if isinstance(value, EnumMeta):
        return _text(list(value.__members__.items()), callees)
    if isinstance(value, type):
        return f"{value.__name__}{getattr(value, '_fields', '')}"
    if isinstance(value, FunctionType) and not _is_library(value.__module__):
        callees.append(value)
        return f"{value.__module__}.{value.__qualname__}"
    return getattr(value, "__name__", "")
