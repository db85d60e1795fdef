"""Writes the C function through which Python calls compiled code, in LLVM's language.

numba's own works only with the numba and the Python that made it. This one uses Python's stable
ABI, and the fields of an array that numpy's ABI fixes. It checks each argument, releases the GIL
for the call, and returns NotImplemented if the arguments are of another kind.
"""

import ctypes
import itertools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from kvd.system.native.loader import ENTRY
from kvd.system.native.signature import Array, Group, Kind

types: Any = numba.types  # whose stubs refuse what is known only at run time
_INT, _LONG, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()
_OBJECT = ir.IntType(8).as_pointer()
_EQUAL = 2  # Py_EQ
_CONTIGUOUS, _WRITABLE = 0x1, 0x400  # NPY_ARRAY_C_CONTIGUOUS, NPY_ARRAY_WRITEABLE


class _ArrayFields(ctypes.Structure):
    """PyArrayObject."""

    _fields_ = (
        ("header", ctypes.c_byte * (object.__basicsize__ - 8)),
        ("type", ctypes.c_void_p),  # as in every object
        ("data", ctypes.c_void_p),
        ("dimensions", ctypes.c_int),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


def numba_type(kind: Kind) -> Any:
    if isinstance(kind, Array):
        item, layout = numba.from_dtype(kind.dtype), "C" if kind.contiguous else "A"
        return types.Array(item, kind.dimensions, layout, readonly=not kind.writable)
    if isinstance(kind, Group):
        return types.BaseTuple.from_types([numba_type(item) for item in kind.items], kind.type)
    return numba.from_dtype(np.dtype(kind))


def build(result: Any, kind: Kind) -> ir.Module:
    """A module whose entry calls what numba has compiled into `result`."""
    context, returned = result.target_context, result.signature.return_type
    module = context.create_module(ENTRY)
    entry = _Entry(context, module)
    builder = entry.builder
    arguments = cgutils.unpack_tuple(builder, entry.unbox(kind, builder.function.args[1]))
    callee = context.declare_function(module, result.fndesc)
    thread = entry.call("PyEval_SaveThread", _OBJECT)
    status, value = context.call_conv.call_function(
        builder, callee, returned, result.signature.args, arguments
    )
    entry.call("PyEval_RestoreThread", ir.VoidType(), thread)
    with builder.if_then(status.is_error, likely=False):
        error = next(entry.guards)
        text = context.insert_const_string(module, f"{result.fndesc.qualname} raised an exception")
        entry.call("PyErr_SetString", ir.VoidType(), error, text)
        builder.ret(_OBJECT(None))
    builder.ret(entry.box(returned, value))
    return module


class _Entry:
    """`PyObject *entry(PyObject *guards, PyObject *arguments)`, as it is being written."""

    def __init__(self, context: Any, module: ir.Module) -> None:
        function = ir.Function(module, ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT]), ENTRY)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._context = context
        self.guards = (self._item(function.args[0], index) for index in itertools.count())
        self._misfit = function.append_basic_block()
        with self.builder.goto_block(self._misfit):
            self.builder.ret(self._singleton("_Py_NotImplementedStruct"))

    def unbox(self, kind: Kind, value: Any) -> Any:
        self._require_equal(self._field(value, "type", _OBJECT), next(self.guards))
        if isinstance(kind, Array):
            return self._unbox_array(kind, value)
        if isinstance(kind, Group):
            self._require_equal(self.call("PyTuple_Size", _LONG, value), _LONG(len(kind.items)))
            items = [self.unbox(item, self._item(value, i)) for i, item in enumerate(kind.items)]
            return self._context.make_tuple(self.builder, numba_type(kind), items)
        if kind == "bool":
            return self.builder.trunc(self.call("PyObject_IsTrue", _INT, value), ir.IntType(1))
        if kind == "float64":
            return self.call("PyFloat_AsDouble", _DOUBLE, value)
        if kind == "uint64":
            return self.call("PyLong_AsUnsignedLongLongMask", _LONG, value)
        number = self.call("PyLong_AsLongLong", _LONG, value)
        overflowed = cgutils.is_not_null(self.builder, self.call("PyErr_Occurred", _OBJECT))
        with self.builder.if_then(overflowed, likely=False):
            self.builder.ret(_OBJECT(None))
        return number

    def box(self, kind: Any, value: Any) -> Any:
        if kind == types.none:
            return self._singleton("_Py_NoneStruct")
        if isinstance(kind, types.BaseTuple):
            items = list(map(self.box, kind, cgutils.unpack_tuple(self.builder, value)))
            layout = self._context.insert_const_string(self.builder.module, f"({'N' * len(items)})")
            build = ir.FunctionType(_OBJECT, [_OBJECT], var_arg=True)
            function = cgutils.get_or_insert_function(self.builder.module, build, "Py_BuildValue")
            return self.builder.call(function, [layout, *items])
        if isinstance(kind, types.Boolean):
            name, wide = "PyBool_FromLong", types.int64
        elif isinstance(kind, types.Float):
            name, wide = "PyFloat_FromDouble", types.float64
        elif isinstance(kind, types.Integer) and kind.signed:
            name, wide = "PyLong_FromLongLong", types.int64
        elif isinstance(kind, types.Integer):
            name, wide = "PyLong_FromUnsignedLongLong", types.uint64
        else:
            raise TypeError(f"compiled code returns numbers and tuples to Python, not {kind}")
        return self.call(name, _OBJECT, self._context.cast(self.builder, value, kind, wide))

    def call(self, name: str, returned: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returned, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def _unbox_array(self, kind: Array, value: Any) -> Any:
        builder = self.builder
        dtypes = self._field(value, "dtype", _OBJECT), next(self.guards)
        same = self.call("PyObject_RichCompareBool", _INT, *dtypes, _INT(_EQUAL))
        self._require_equal(same, _INT(1))
        self._require_equal(self._field(value, "dimensions", _INT), _INT(kind.dimensions))
        flags = builder.and_(self._field(value, "flags", _INT), _INT(_CONTIGUOUS | _WRITABLE))
        self._require_equal(flags, _INT(_CONTIGUOUS * kind.contiguous | _WRITABLE * kind.writable))
        array = self._context.make_array(numba_type(kind))(self._context, builder)
        shape, strides = (
            [builder.load(builder.gep(start, [_LONG(i)])) for i in range(kind.dimensions)]
            for start in (self._field(value, n, _LONG.as_pointer()) for n in ("shape", "strides"))
        )
        data = self._field(value, "data", array.data.type)
        self._context.populate_array(
            array,
            data=data,
            shape=shape,
            strides=strides,
            itemsize=kind.dtype.itemsize,
            meminfo=None,
        )
        return array._getvalue()  # noqa: SLF001

    def _field(self, value: Any, name: str, kind: Any) -> Any:
        address = self.builder.gep(value, [_LONG(getattr(_ArrayFields, name).offset)])
        return self.builder.load(self.builder.bitcast(address, kind.as_pointer()))

    def _item(self, items: Any, index: int) -> Any:
        return self.call("PyTuple_GetItem", _OBJECT, items, _LONG(index))

    def _singleton(self, name: str) -> Any:
        module = self.builder.module
        value = module.globals.get(name) or ir.GlobalVariable(module, _OBJECT.pointee, name)
        self.call("Py_IncRef", ir.VoidType(), value)
        return value

    def _require_equal(self, a: Any, b: Any) -> None:
        fits = self.builder.append_basic_block()
        self.builder.cbranch(self.builder.icmp_unsigned("==", a, b), fits, self._misfit)
        self.builder.position_at_end(fits)
