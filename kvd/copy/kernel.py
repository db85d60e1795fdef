"""The one routine that runs plans on host memory."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from kvd.geometry.plan import LOOPS, PAGE, PAGE_STRIDE, RUN, SLOT, WORKER
from kvd.native import compiled, intrinsic

_LINE = 64
_BYTE = ir.IntType(8)
_INT = ir.IntType(32)


def _mover(size: int, streaming: bool = False) -> Any:
    """An intrinsic that copies `size` bytes. A streaming one needs an aligned destination."""

    def move(typing_context: Any, destination: Any, source: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            kind = ir.VectorType(ir.IntType(64), size // 8) if size > 8 else ir.IntType(8 * size)
            to, start = (builder.inttoptr(a, kind.as_pointer()) for a in arguments)
            store = builder.store(builder.load(start, align=1), to, align=size if streaming else 1)
            if streaming:
                # It goes around the cache, so the destination is not read first.
                store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

        return types.void(types.int64, types.int64), generate

    return intrinsic(move)


_stream_line = _mover(_LINE, streaming=True)
_move_1, _move_2, _move_4 = (_mover(size) for size in (1, 2, 4))


@intrinsic
def _memcpy(typing_context: Any, destination: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, start = (builder.inttoptr(a, _BYTE.as_pointer()) for a in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """Into the second-level cache. It never faults."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        pointer = builder.inttoptr(arguments[0], _BYTE.as_pointer())
        builder.call(function, [pointer, _INT(0), _INT(2), _INT(1)])

    return types.void(types.int64), generate


@intrinsic
def _drain_stores(typing_context: Any) -> Any:
    """Streaming stores are not ordered by themselves. LLVM's fence need not order them either."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if context.codegen().magic_tuple()[0].startswith("x86"):
            kind = ir.FunctionType(ir.VoidType(), [])
            sfence = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.sfence")
            builder.call(sfence, [])
        builder.fence("seq_cst")

    return types.void(), generate


@compiled
def copy_rows(
    rows: np.ndarray,
    slots: np.ndarray,
    pages: np.ndarray,
    to_pool: bool,
    start: int,
    stop: int,
    give_way: np.ndarray,
) -> int:
    """Run steps `start` to `stop` of a move. A step is one row of the plan for one key.

    A put ends early once another thread sets `give_way[0]`. Returns the step that is next.
    """
    key, index = divmod(start, len(rows))
    worker, slot = _addresses(rows, slots, pages, key, index)
    for step in range(start, stop):
        row = rows[index]
        to, source = (slot, worker) if to_pool else (worker, slot)
        if step + 1 < stop:
            key, index = (key + 1, 0) if index + 1 == len(rows) else (key, index + 1)
            worker, slot = _addresses(rows, slots, pages, key, index)
        _copy_row(row, to_pool, to, source, worker if to_pool else slot)
        if to_pool and give_way[0]:
            stop = step + 1
            break
    _drain_stores()
    return stop


@compiled
def _addresses(
    rows: np.ndarray, slots: np.ndarray, pages: np.ndarray, key: int, index: int
) -> tuple[int, int]:
    row = rows[index]
    return row[WORKER] + pages[key, row[PAGE]] * row[PAGE_STRIDE], slots[key] + row[SLOT]


@compiled
def _copy_row(row: np.ndarray, to_pool: bool, to: int, source: int, ahead: int) -> None:
    """`ahead` is the next step's source. It is fetched in address order while this one is copied.

    The processor's own prefetcher follows neither the permuted reads nor the jump between pages.
    """
    d, s = (LOOPS + 2, LOOPS + 1) if to_pool else (LOOPS + 1, LOOPS + 2)
    run, count, to_step, source_step = row[RUN], row[LOOPS + 9], row[d + 9], row[s + 9]
    for i in range(row[LOOPS]):
        for j in range(row[LOOPS + 3]):
            for k in range(row[LOOPS + 6]):
                a = to + i * row[d] + j * row[d + 3] + k * row[d + 6]
                b = source + i * row[s] + j * row[s + 3] + k * row[s + 6]
                if not (a | run | to_step) % _LINE:
                    for n in range(count):
                        for offset in range(0, run, _LINE):
                            _prefetch(ahead)
                            ahead += _LINE
                            _stream_line(a + n * to_step + offset, b + n * source_step + offset)
                else:
                    _copy_unaligned(a, b, run, count, to_step, source_step)


@compiled
def _copy_unaligned(
    to: int, source: int, run: int, count: int, to_step: int, source_step: int
) -> None:
    # Single elements, as in a transposed K, are too short for a call each.
    if run == 1:
        for n in range(count):
            _move_1(to + n * to_step, source + n * source_step)
    elif run == 2:
        for n in range(count):
            _move_2(to + n * to_step, source + n * source_step)
    elif run == 4:
        for n in range(count):
            _move_4(to + n * to_step, source + n * source_step)
    else:
        for n in range(count):
            _memcpy(to + n * to_step, source + n * source_step, run)
