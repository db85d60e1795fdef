"""What compiled threads need to work together without the GIL."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from kvd.copy.cpu.instructions import call_libc
from kvd.system.native import intrinsic

_INT, _LONG = ir.IntType(32), ir.IntType(64)


def _of_two_numbers(emit: Callable[[Any, Any, Any], Any]) -> Any:
    def define(typing_context: Any, first: Any, second: Any) -> Any:
        from numba import types

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(builder, *arguments)

        return types.int64(types.int64, types.int64), generate

    return intrinsic(define)


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _LONG.as_pointer())


@_of_two_numbers
def add(builder: Any, address: Any, change: Any) -> Any:
    """Returns what was there before."""
    return builder.atomic_rmw("add", _word(builder, address), change, "seq_cst")


@_of_two_numbers
def swap(builder: Any, address: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", _word(builder, address), value, "seq_cst")


@_of_two_numbers
def listen(builder: Any, eventfd: Any, address: Any) -> Any:
    """Waits for a `ring`, and leaves its value at the address. A signal may end it early."""
    return call_libc(builder, "eventfd_read", builder.trunc(eventfd, _INT), _word(builder, address))


@_of_two_numbers
def ring(builder: Any, eventfd: Any, value: Any) -> Any:
    return call_libc(builder, "eventfd_write", builder.trunc(eventfd, _INT), value)


@intrinsic
def table_at(typing_context: Any, address: Any, rows: Any, columns: Any) -> Any:
    """The contiguous int64 table that lies at an address."""
    from numba import types

    kind = types.Array(types.int64, 2, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, *shape = arguments
        array = context.make_array(kind)(context, builder)
        strides = [builder.mul(shape[1], _LONG(8)), _LONG(8)]
        context.populate_array(
            array,
            data=_word(builder, start),
            shape=shape,
            strides=strides,
            itemsize=8,
            meminfo=None,
        )
        return array._getvalue()  # noqa: SLF001

    return kind(types.int64, types.int64, types.int64), generate
