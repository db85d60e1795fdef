"""Has numba compile a function, and makes object files of it that need only Python and libc."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import binding as llvm
from numba import extending, types
from numba.core.registry import cpu_target

from kvd.system.native import entry, loader
from kvd.system.native.signature import Kind

# Loops are then optimized alike, whatever the processor that compiles them.
vars(numba.config).update(CPU_NAME="generic", CPU_FEATURES="")

# Without numba's runtime, passing arrays around costs no atomic reference counts.
_OPTIONS: Any = {
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "error_model": "numpy",
}


def function_type(function: Callable[..., Any]) -> Any:
    return types.Dispatcher(_dispatcher(function))


def intrinsic_type(define: Callable[..., Any]) -> Any:
    intrinsic = extending.intrinsic(define)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(intrinsic)


def machine_code(
    function: Callable[..., Any], kind: Kind, processors: list[str]
) -> dict[str, bytes]:
    """An object file for each processor, of a function with arguments of a kind."""
    arguments = tuple(entry.numba_type(kind))
    _dispatcher(function).compile(arguments)
    result = _dispatcher(function).overloads[arguments]
    module = llvm.parse_assembly(str(entry.build(result, kind)))
    module.link_in(llvm.parse_assembly(result.library.get_llvm_str()))
    _seal(module, result.fndesc.qualname)
    return {p: loader.target_machine(p).emit_object(module.clone()) for p in processors}


@cache
def _dispatcher(function: Callable[..., Any]) -> Any:
    return numba.njit(**_OPTIONS)(function)


def _seal(module: Any, title: str) -> None:
    """Hide all but the entry, and refuse what would hold only in this process."""
    process = ctypes.CDLL(None)
    for symbol in (*module.functions, *module.global_variables):
        name = symbol.name
        if name.startswith("llvm.") or name == loader.ENTRY:
            continue
        foreign = symbol.is_declaration and not hasattr(process, name)
        if foreign or name.startswith("numba.dynamic.globals"):
            raise TypeError(f"{title} needs {name}, which is not there without numba")
        if not symbol.is_declaration:
            symbol.linkage = "internal"
