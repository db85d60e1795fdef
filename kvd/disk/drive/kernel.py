"""The compiled loop that moves rows between memory and a file, and hashes them, without the GIL.

O_DIRECT wants each buffer at a multiple of `memory` bytes, and offsets and lengths in multiples of
`sector`. The part of a row that meets both goes directly, and the rest through a bounce buffer.
"""

import ctypes
import errno
from typing import Any

import numpy as np
from llvmlite import ir
from xxhash._xxhash import __file__ as xxhash_path

from kvd.system.native import compiled, i64, intrinsic

ALIGN = 4096
"""Writes start and end at multiples of this, so no two share a sector on any drive."""

READ_GAP = ALIGN
"""A read goes on across so many bytes, such as a block's table: larger requests are faster."""

OFFSET, ADDRESS, SIZE, SEED, CHECKSUM = range(5)  # a row's columns
PREADV, PWRITEV, ERRNO, MEMCPY, MEMSET, XXH3 = range(6)
END_OF_FILE = errno.ENODATA
_IOV_MAX = 1024


def _functions() -> np.ndarray:
    libc, library = ctypes.CDLL(None), ctypes.CDLL(xxhash_path)
    names = "preadv", "pwritev", "__errno_location", "memcpy", "memset"
    # Builds for x86 also have a variant that picks the processor's widest vectors.
    xxh3 = getattr(library, "XXH3_64bits_withSeed_dispatch", library.XXH3_64bits_withSeed)
    found = [*(libc[name] for name in names), xxh3]
    return np.array([ctypes.cast(function, ctypes.c_void_p).value for function in found], np.int64)


FUNCTIONS = _functions()
"""The addresses of the C functions. They are passed in, since cached code cannot hold one."""
WITHOUT_HASH = np.append(FUNCTIONS[:XXH3], 0)


@intrinsic
def _call(typing_context: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Call a C function of up to four integers or pointers, which all travel in registers."""
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 4)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.int64(*[types.int64] * 5), generate


@intrinsic
def _int_at(typing_context: Any, address: Any) -> Any:
    from numba import types

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], ir.IntType(32).as_pointer()))

    return types.int32(types.int64), generate


@compiled
def hash_rows(functions: np.ndarray, rows: np.ndarray) -> None:
    for row in rows:
        row[CHECKSUM] = _call(functions[XXH3], row[ADDRESS], row[SIZE], row[SEED], 0)


@compiled
def _direct_part(row: np.ndarray, memory: int, sector: int) -> tuple[int, int]:
    """The first byte of a row that can go directly, and the one after the last."""
    head = min(-row[OFFSET] % sector, row[SIZE])
    if (row[ADDRESS] + head) % memory:
        return head, head
    return head, head + (row[SIZE] - head) // sector * sector


@compiled
def _copy(functions: np.ndarray, row: np.ndarray, mirror: int, a: int, b: int, out: bool) -> None:
    """Copy bytes `a` to `b` of a row out to the bounce buffer, or back."""
    own, bounced = row[ADDRESS] + a, mirror + row[OFFSET] + a
    _call(functions[MEMCPY], bounced if out else own, own if out else bounced, b - a, 0)


@compiled
def _append(vectors: np.ndarray, count: int, address: int, size: int) -> int:
    if not size:
        return count
    vectors[count, 0], vectors[count, 1] = address, size
    return count + 1


@compiled
def _transfer(functions: np.ndarray, call: int, fd: int, vectors: np.ndarray, at: int) -> int:
    """Run preadv or pwritev until all is done. Returns 0 or an errno."""
    first = i64(0)
    while first < len(vectors):
        address = i64(vectors.ctypes.data) + 16 * first
        done = _call(functions[call], fd, address, min(len(vectors) - first, _IOV_MAX), at)
        if done < 0:
            code = i64(_int_at(_call(functions[ERRNO], 0, 0, 0, 0)))
            if code == errno.EINTR:
                continue
            return code
        if not done or done % 512:
            return END_OF_FILE
        at += done
        while first < len(vectors) and done >= vectors[first, 1]:
            done -= vectors[first, 1]
            first += 1
        if done:
            vectors[first, 0] += done
            vectors[first, 1] -= done
    return 0


@compiled
def _move_run(
    functions: np.ndarray,
    fd: int,
    rows: np.ndarray,
    write: bool,
    memory: int,
    sector: int,
    bounce: int,
    vectors: np.ndarray,
) -> int:
    """Move rows that follow each other in the file, with one call. Returns 0 or an errno.

    `bounce` mirrors the file from the first row's sector on, and only what is needed is touched.
    """
    begin = rows[0, OFFSET] // sector * sector
    mirror = bounce - begin
    count, covered, filled = i64(0), begin, begin
    for row in rows:
        start, stop = _direct_part(row, memory, sector)
        if write:
            _call(functions[MEMSET], mirror + filled, 0, row[OFFSET] - filled, 0)
            _copy(functions, row, mirror, i64(0), start, write)
            _copy(functions, row, mirror, stop, row[SIZE], write)
        filled = row[OFFSET] + row[SIZE]
        if start < stop:
            count = _append(vectors, count, mirror + covered, row[OFFSET] + start - covered)
            count = _append(vectors, count, row[ADDRESS] + start, stop - start)
            covered = row[OFFSET] + stop
    padding = -filled % (ALIGN if write else sector)
    if write:
        _call(functions[MEMSET], mirror + filled, 0, padding, 0)
    count = _append(vectors, count, mirror + covered, filled + padding - covered)
    code = _transfer(functions, i64(PWRITEV if write else PREADV), fd, vectors[:count], begin)
    if code:
        return code
    if not write:
        for row in rows:
            start, stop = _direct_part(row, memory, sector)
            _copy(functions, row, mirror, i64(0), start, write)
            _copy(functions, row, mirror, stop, row[SIZE], write)
    if functions[XXH3]:
        hash_rows(functions, rows)
    return 0


@compiled
def move_rows(
    functions: np.ndarray,
    fd: int,
    rows: np.ndarray,
    write: bool,
    memory: int,
    sector: int,
    bounce: int,
    vectors: np.ndarray,
) -> int:
    """Move and hash rows. Returns 0 or an errno. A run that fails gets no checksums."""
    start, failure = i64(0), i64(0)
    for stop in range(1, len(rows) + 1):
        end = rows[stop - 1, OFFSET] + rows[stop - 1, SIZE]
        reach = end + -end % ALIGN + (0 if write else READ_GAP)
        if stop == len(rows) or not end <= rows[stop, OFFSET] <= reach:
            code = _move_run(
                functions, fd, rows[start:stop], write, memory, sector, bounce, vectors
            )
            start, failure = stop, code or failure
    return failure
