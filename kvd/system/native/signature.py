"""Describes the arguments of a compiled function, without numba."""

from typing import Any, NamedTuple

import numpy as np


class Array(NamedTuple):
    dtype: np.dtype
    dimensions: int
    contiguous: bool
    writable: bool


class Group(NamedTuple):
    """A tuple, which may be a named one."""

    type: type
    items: tuple["Kind", ...]


Kind = Array | Group | str  # a number's kind is the name of its dtype


def kind_of(value: Any) -> Kind:
    """What machine code must know of a value."""
    if isinstance(value, np.ndarray):
        return Array(value.dtype, value.ndim, value.flags.c_contiguous, value.flags.writeable)
    if isinstance(value, tuple):
        return Group(type(value), tuple(map(kind_of, value)))
    if isinstance(value, bool | np.bool_):
        return "bool"
    # All other integers share one kind, so that a number out of a table needs no code of its own.
    if isinstance(value, int | np.integer):
        return "uint64" if isinstance(value, np.uint64) else "int64"
    if isinstance(value, float):
        return "float64"
    raise TypeError(f"compiled code takes numbers, arrays and tuples, not {type(value).__name__}")


def guards_of(value: Any) -> tuple[Any, ...]:
    """The types and dtypes that later arguments are compared with, in the order of entry.py."""
    if isinstance(value, np.ndarray):
        return type(value), value.dtype
    if isinstance(value, tuple):
        return type(value), *(guard for item in value for guard in guards_of(item))
    return (type(value),)
