"""Turns an object file into a Python function, and knows which of them this processor can run."""

import ctypes
import platform
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding as llvm

ENTRY = "kvd_entry"
"""The one symbol that an object file exports."""

_V3 = "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_V4 = f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"
_X86_FEATURES = {"x86-64": "", "x86-64-v3": _V3, "x86-64-v4": _V4}

PROCESSORS = list(_X86_FEATURES) if platform.machine() == "x86_64" else [platform.machine()]
"""What code is compiled for. Every processor of this architecture runs the first."""

_METH_VARARGS = 1
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def best_of(processors: list[str]) -> str:
    """The last of `processors` whose instructions this one has."""
    return [p for p in processors if all(map(_has, _X86_FEATURES.get(p, "").split()))][-1]


def target_machine(processor: str) -> Any:
    """LLVM's code generator for one of `PROCESSORS`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    name = processor if processor in _X86_FEATURES else "generic"
    # The large model, since the code may lie anywhere, far from the functions that it calls.
    return target.create_target_machine(name, opt=3, reloc="static", codemodel="large", jit=True)


def load(code: bytes, guards: tuple[Any, ...]) -> Callable[..., Any]:
    """The entry of an object file. It returns NotImplemented unless its arguments fit `guards`."""
    method, _ = _link(code)
    # Last comes what it raises: numba, once loaded, gives that symbol another meaning.
    return _new_function(ctypes.addressof(method), (*guards, RuntimeError), None)


@cache
def _link(code: bytes) -> tuple[_MethodDef, Any]:
    """Both are kept for good, since a thread may be in the code as the process ends."""
    machine = target_machine(PROCESSORS[0])
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    method = _MethodDef(ENTRY.encode(), engine.get_function_address(ENTRY), _METH_VARARGS)
    engine.detach()
    return method, engine


@cache
def _has(feature: str) -> bool:
    return bool(llvm.get_host_cpu_features().get(feature))
