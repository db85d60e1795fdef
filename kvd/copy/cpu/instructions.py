"""The machine instructions that the copy routine needs, and numba does not offer."""

from typing import Any

from llvmlite import ir

from kvd.system.native import intrinsic

LINE = 64
VECTOR = 16  # the bytes of a register that every processor has
_BYTE = ir.IntType(8)
_INT = ir.IntType(32)
_CLOCK_MONOTONIC = 1


def call_libc(builder: Any, name: str, *arguments: Any) -> Any:
    """Call a function that returns an int, and widen that."""
    from numba.core import cgutils

    kind = ir.FunctionType(_INT, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.sext(builder.call(function, arguments), ir.IntType(64))


def _store(builder: Any, value: Any, pointer: Any, alignment: int) -> None:
    """An aligned store goes around the cache, so the destination is not read first."""
    store = builder.store(value, pointer, align=alignment or 1)
    if alignment:
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))


def _mover(size: int, streaming: bool = False) -> Any:
    """An intrinsic that copies `size` bytes. A streaming one needs an aligned destination."""

    def move(typing_context: Any, destination: Any, source: Any) -> Any:
        from numba import types

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            kind = ir.VectorType(ir.IntType(64), size // 8) if size > 8 else ir.IntType(8 * size)
            to, start = (builder.inttoptr(a, kind.as_pointer()) for a in arguments)
            _store(builder, builder.load(start, align=1), to, size if streaming else 0)

        return types.void(types.int64, types.int64), generate

    return intrinsic(move)


def _transposer(item: int) -> Any:
    """An intrinsic that turns a tile: a line in each of a few rows, from a vector in each of many.

    The destination's rows must be aligned.
    """
    side = VECTOR // item
    vector = ir.VectorType(ir.IntType(8 * item), side)
    order = [i // 2 + i % 2 * side for i in range(2 * side)]
    halves = [ir.VectorType(_INT, side)(half) for half in (order[:side], order[side:])]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, to_step, source, source_step = arguments

        def at(base: Any, step: Any, row: int, offset: int = 0) -> Any:
            address = builder.add(base, builder.mul(step, step.type(row)))
            return builder.inttoptr(builder.add(address, step.type(offset)), vector.as_pointer())

        squares = []
        for first in range(0, LINE // item, side):
            rows = [builder.load(at(source, source_step, first + i), align=1) for i in range(side)]
            # Interleaving the upper rows with the lower, once for each bit of `side`, transposes.
            for _ in range(side.bit_length() - 1):
                pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
                rows = [builder.shuffle_vector(a, b, half) for a, b in pairs for half in halves]
            squares.append(rows)
        for row in range(side):
            for index, square in enumerate(squares):
                _store(builder, square[row], at(to, to_step, row, index * VECTOR), VECTOR)

    def transpose(typing_context: Any, to: Any, to_step: Any, source: Any, source_step: Any) -> Any:
        from numba import types

        return types.void(*[types.int64] * 4), generate

    return intrinsic(transpose)


stream_line = _mover(LINE, streaming=True)
move_1, move_2, move_4 = (_mover(size) for size in (1, 2, 4))
transpose_2, transpose_4 = _transposer(2), _transposer(4)


@intrinsic
def memcpy(typing_context: Any, destination: Any, source: Any, size: Any) -> Any:
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, start = (builder.inttoptr(a, _BYTE.as_pointer()) for a in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Into the second-level cache. It never faults."""
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(arguments[0], _BYTE.as_pointer())
        builder.call(function, [pointer, _INT(0), _INT(2), _INT(1)])

    return types.void(types.int64), generate


@intrinsic
def offer_core(typing_context: Any) -> Any:
    """Lets any thread that waits for this core run. Returns how many nanoseconds that took."""
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        long = ir.IntType(64)
        timespec = cgutils.alloca_once(builder, ir.ArrayType(long, 2))

        def now() -> Any:
            call_libc(builder, "clock_gettime", _INT(_CLOCK_MONOTONIC), timespec)
            seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec), 2)
            return builder.add(builder.mul(seconds, long(10**9)), nanoseconds)

        before = now()
        call_libc(builder, "sched_yield")
        return builder.sub(now(), before)

    return types.int64(), generate


@intrinsic
def drain_stores(typing_context: Any) -> Any:
    """Streaming stores are not ordered by themselves. LLVM's fence need not order them either."""
    from numba import types
    from numba.core import cgutils

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if context.codegen().magic_tuple()[0].startswith("x86"):
            kind = ir.FunctionType(ir.VoidType(), [])
            sfence = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.sfence")
            builder.call(sfence, [])
        builder.fence("seq_cst")

    return types.void(), generate
