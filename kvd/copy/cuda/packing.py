"""Cuts a plan into parts that fit a buffer, and each part into two plans that meet in it.

    worker  <-- near -->  buffer  <-- far -->  slot

The buffer is packed in the order of one side, so the copy on that side has the longest runs that
its memory allows, and the other copy does all the permuting.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kvd.geometry.plan import COLUMNS, LOOPS, PAGE, RUN, SLOT, WORKER, Move, Plan, nest, runs_of

# Where a side's stride stands in a loop.
WORKER_SIDE, SLOT_SIDE = 1, 2
MAX_ROWS = 4096
MAX_ROW_BYTES = 8 << 20

_COUNTED_RUNS = 1 << 16


class Part(NamedTuple):
    whole: Plan
    near: Plan  # its "slot" is a key's place in the buffer
    far: Plan  # its "worker" is the buffer, and a key's one page number is its address there


def parts_of(plan: Plan, side: int, limit: int, to_pool: bool) -> list[Part]:
    """Parts of at most `limit` bytes a key, which together copy what `plan` does."""
    rows = plan.rows
    order = (rows[:, WORKER], rows[:, PAGE]) if side == WORKER_SIDE else (rows[:, SLOT],)
    groups: list[list[list[int]]] = [[]]
    size = 0
    for long_row in rows[np.lexsort(order)].tolist():
        for row in _halved(long_row, side, min(limit, MAX_ROW_BYTES)):
            if size + _bytes_of(row) > limit or len(groups[-1]) == MAX_ROWS:
                groups.append([])
                size = 0
            groups[-1].append(row)
            size += _bytes_of(row)
    return [_part(group, side, to_pool) for group in groups]


def mean_run(plans: list[Plan]) -> float:
    """The bytes that one DMA entry would move, on average."""
    return sum(plan.size for plan in plans) / sum(_run_count(plan) for plan in plans)


def slot_ends(rows: np.ndarray) -> np.ndarray:
    """For each row, the offset past the last byte that it touches in the slot."""
    spans = ((rows[:, LOOPS::3] - 1) * rows[:, LOOPS + SLOT_SIDE :: 3]).sum(axis=1)
    return rows[:, SLOT] + spans + rows[:, RUN]


def _run_count(plan: Plan) -> int:
    count = int(plan.rows[:, LOOPS::3].prod(axis=1).sum())
    if count > _COUNTED_RUNS:
        return count
    scattered = np.arange(plan.rows[:, PAGE].max() + 1)[None] * 2
    return len(runs_of(Move(plan, np.zeros(1, np.int64), scattered)))


def _bytes_of(row: list[int]) -> int:
    return row[RUN] * math.prod(row[LOOPS::3])


def _halved(row: list[int], side: int, limit: int) -> Iterator[list[int]]:
    """Rows of at most `limit` bytes. The widest loop is cut first, which keeps runs whole."""
    if _bytes_of(row) <= limit:
        yield row
        return
    first, second = row.copy(), row.copy()
    if loops := [at for at in range(LOOPS, COLUMNS, 3) if row[at] > 1]:
        at = max(loops, key=lambda at: row[at + side])
        first[at], worker_step, slot_step = row[at] // 2, row[at + 1], row[at + 2]
    else:
        # At a power of two, so that both halves stay aligned.
        at = RUN
        first[at], worker_step, slot_step = 1 << (row[at] - 1).bit_length() - 1, 1, 1
    second[at] -= first[at]
    second[WORKER] += first[at] * worker_step
    second[SLOT] += first[at] * slot_step
    yield from _halved(first, side, limit)
    yield from _halved(second, side, limit)


def _part(rows: list[list[int]], side: int, to_pool: bool) -> Part:
    near, far, size = [], [], 0
    for span in _dense_spans(rows) if side == SLOT_SIDE else ([row] for row in rows):
        first, length = span[0], sum(_bytes_of(row) for row in span)
        if len(span) == 1:
            near_loops, far_loops = _through_buffer(tuple(first[RUN:]), side, to_pool)
            near.append([*first[:SLOT], size, *near_loops])
        else:
            far_loops = nest([], length, to_pool)
            near += [[*row[:SLOT], size + row[SLOT] - first[SLOT], *row[RUN:]] for row in span]
        far.append([size, 1, 0, first[SLOT], *far_loops])
        size += length
    return Part(*(Plan(np.array(table, np.int64), size) for table in (rows, near, far)))


def _dense_spans(rows: list[list[int]]) -> Iterator[list[list[int]]]:
    """Rows that interleave in the slot and leave no gap, as a layer's K and V do; others alone."""
    rows = sorted(rows, key=lambda row: row[SLOT])
    ends = np.maximum.accumulate(slot_ends(np.array(rows))).tolist()
    start = 0
    for stop in range(1, len(rows) + 1):
        if stop == len(rows) or rows[stop][SLOT] >= ends[stop - 1]:
            span, start = rows[start:stop], stop
            dense = sum(_bytes_of(row) for row in span) == ends[stop - 1] - span[0][SLOT]
            yield from [span] if dense else ([row] for row in span)


@lru_cache(1024)
def _through_buffer(
    shape: tuple[int, ...], side: int, to_pool: bool
) -> tuple[list[int], list[int]]:
    """A run and its loops, as they are on each side of the buffer."""
    run = packed = shape[0]
    near, far = [], []
    loops = [shape[at : at + 3] for at in range(1, len(shape), 3)]
    for count, worker, slot in sorted(loops, key=lambda loop: loop[side]):
        near.append((count, worker, packed))
        far.append((count, packed, slot))
        packed *= count
    return nest(near, run, to_pool), nest(far, run, to_pool)
