"""The one kernel, which runs plans within a device's memory.

Only the compiling process imports this: `python -m kvd.copy.cuda.kernel CAPABILITY FORM FILE`.
"""

import re
import sys
from pathlib import Path

import triton
import triton.language as tl

from kvd.copy.cuda import launch
from kvd.geometry import plan

_WORKER = tl.constexpr(plan.WORKER)
_PAGE_STRIDE = tl.constexpr(plan.PAGE_STRIDE)
_PAGE = tl.constexpr(plan.PAGE)
_SLOT = tl.constexpr(plan.SLOT)
_RUN = tl.constexpr(plan.RUN)
_DEPTH = tl.constexpr(plan.DEPTH)
_COLUMNS = tl.constexpr(plan.COLUMNS)
_TILE = tl.constexpr(launch.TILE)


@triton.jit
def run_plan(table, row_count, key_length, width, to_pool):  # type: ignore[no-untyped-def]
    """Program (step, tile) copies one tile of one row of the plan for one key.

    Addresses are 64 bits wide throughout. Only positions within a row, which is at most 8 MiB,
    are 32 bits wide, since division is several times faster there.
    """
    step = tl.program_id(0)
    row = table + (step % row_count) * _COLUMNS
    key = table + row_count * _COLUMNS + (step // row_count) * key_length
    page = tl.load(key + 1 + tl.load(row + _PAGE))

    word = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    run_words = (tl.load(row + _RUN) // width).to(tl.int32)
    rest = word // run_words
    offset = (word - rest * run_words).to(tl.int64) * width
    worker = tl.load(row + _WORKER) + page * tl.load(row + _PAGE_STRIDE) + offset
    slot = tl.load(key) + tl.load(row + _SLOT) + offset
    for inner in tl.static_range(_DEPTH):
        loop = row + (_COLUMNS - 3 - 3 * inner)
        count = tl.load(loop).to(tl.int32)
        outer = rest // count
        index = (rest - outer * count).to(tl.int64)
        worker += index * tl.load(loop + 1)
        slot += index * tl.load(loop + 2)
        rest = outer

    inside = rest == 0
    source = tl.where(to_pool != 0, worker, slot)
    target = tl.where(to_pool != 0, slot, worker)
    if width == 8:
        _copy(target, source, inside, tl.int64)
    elif width == 4:
        _copy(target, source, inside, tl.int32)
    elif width == 2:
        _copy(target, source, inside, tl.int16)
    else:
        _copy(target, source, inside, tl.int8)


@triton.jit
def _copy(target, source, inside, word: tl.constexpr):  # type: ignore[no-untyped-def]
    words = tl.load(source.to(tl.pointer_type(word)), mask=inside)
    tl.store(target.to(tl.pointer_type(word)), words, mask=inside)


def compile_for(capability: int, form: str) -> bytes:
    """A "cubin", or "ptx" for any driver from CUDA 12 on. This needs only Triton, and no GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    signature = dict.fromkeys(run_plan.arg_names, "i64") | {"table": "*i64"}
    compiled = triton.compile(
        ASTSource(run_plan, signature),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": launch.WARPS, "ptx_version": 80 if form == "ptx" else None},
    )
    # The daemon launches it without Triton, so it must ask for nothing that the daemon omits.
    facts = compiled.metadata._asdict()
    needs = [n for n in ("shared", "global_scratch_size", "profile_scratch_size") if facts.get(n)]
    entry = re.search(r"\.entry run_plan\((.*?)\)", compiled.asm["ptx"], re.DOTALL)
    widths = re.findall(r"\.param \.[a-z](\d+)", entry[1]) if entry else []
    if needs or set(widths) != {"64"} or not 5 <= len(widths) <= launch.ARGUMENTS:
        raise RuntimeError(f"this Triton's kernel needs {needs} and arguments of {widths} bits")
    if facts["num_warps"] != launch.WARPS:
        raise RuntimeError(f"this Triton's kernel needs {facts['num_warps']} warps")
    return compiled.asm["ptx"].encode() + b"\0" if form == "ptx" else compiled.asm["cubin"]


if __name__ == "__main__":
    Path(sys.argv[3]).write_bytes(compile_for(int(sys.argv[1]), sys.argv[2]))
