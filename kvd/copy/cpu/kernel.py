"""The one routine that runs plans on host memory."""

import numpy as np

from kvd.copy.cpu import instructions as cpu
from kvd.copy.cpu.instructions import LINE, VECTOR
from kvd.geometry.plan import LONG_RUN, LOOPS, PAGE, PAGE_STRIDE, RUN, SLOT, WORKER
from kvd.system.native import compiled, tuned

# A worker's pages are scattered, and may be small. A put fetches a line of one this many steps
# early, so that its address is translated in time.
_EARLY = 3
# A step of this size is fetched from its start and its middle in turns. Smaller ones lose by that.
_TWO_STREAMS = 32 << 10
_MOST_LENT = 2_000_000  # nanoseconds, after which the caller decides whether to offer again
# An offer costs a thirtieth of the time up to the next, so they thin out while none is taken.
_TAKEN_NANOSECONDS, _MOST_THINNING = 8000, 4


@tuned
def copy_rows(
    rows: np.ndarray,
    slots: np.ndarray,
    pages: np.ndarray,
    to_pool: bool,
    start: int,
    stop: int,
    give_way: np.ndarray,
    offer_steps: int,
) -> tuple[int, int]:
    """Run steps `start` to `stop` of a move. A step is one row of the plan for one key.

    A put ends early once another thread sets `give_way[0]`. Unless `offer_steps` is 0, it
    offers its core to other threads after each so many, and ends once they have had it for long.
    Returns the step that is next, and the nanoseconds for which they had it.
    """
    lent, until_offer, thinning = 0, offer_steps, 1
    key, index = divmod(start, len(rows))
    worker, slot = _addresses(rows, slots, pages, key, index)
    for step in range(start, stop):
        row = rows[index]
        to, source = (slot, worker) if to_pool else (worker, slot)
        if step + 1 < stop:
            key, index = (key + 1, 0) if index + 1 == len(rows) else (key, index + 1)
            worker, slot = _addresses(rows, slots, pages, key, index)
        if to_pool and step + _EARLY < stop:
            later_key, later_index = divmod(step + _EARLY, len(rows))
            cpu.prefetch(_addresses(rows, slots, pages, later_key, later_index)[0])
        _copy_row(row, to_pool, to, source, worker if to_pool else slot)
        until_offer -= 1
        if not until_offer:
            took = cpu.offer_core()
            thinning = 1 if took > _TAKEN_NANOSECONDS else min(thinning + 1, _MOST_THINNING)
            lent, until_offer = lent + took, offer_steps * thinning
        if to_pool and (give_way[0] or lent > _MOST_LENT):
            stop = step + 1
            break
    cpu.drain_stores()
    return stop, lent


@compiled
def _addresses(
    rows: np.ndarray, slots: np.ndarray, pages: np.ndarray, key: int, index: int
) -> tuple[int, int]:
    row = rows[index]
    return row[WORKER] + pages[key, row[PAGE]] * row[PAGE_STRIDE], slots[key] + row[SLOT]


@compiled
def _copy_row(row: np.ndarray, to_pool: bool, to: int, source: int, ahead: int) -> None:
    """`ahead` is the next step's source. It is fetched while this one is copied.

    The processor's own prefetcher follows neither the permuted reads nor the jump between pages.
    """
    d, s = (LOOPS + 2, LOOPS + 1) if to_pool else (LOOPS + 1, LOOPS + 2)
    run, count, to_step, source_step = row[RUN], row[LOOPS + 9], row[d + 9], row[s + 9]
    lines, to_line, source_line = row[LOOPS + 6], row[d + 6], row[s + 6]
    # The two inner loops transpose a matrix, as for the K of vLLM's CPU attention.
    in_tiles = (run == 2 or run == 4) and to_step == source_line == run
    in_tiles &= not (count * run | to_line) % LINE and not lines * run % VECTOR
    size = row[LOOPS] * row[LOOPS + 3] * lines * count * run
    fetches = to_pool and run < LONG_RUN  # gets, and long runs, are a tenth faster without
    other, stride = (ahead + size // 2, LINE) if size >= _TWO_STREAMS else (ahead + LINE, 2 * LINE)
    for i in range(row[LOOPS]):
        for j in range(row[LOOPS + 3]):
            to_first = to + i * row[d] + j * row[d + 3]
            source_first = source + i * row[s] + j * row[s + 3]
            if in_tiles and not to_first % LINE:
                ahead = _transpose(
                    to_first, source_first, run, lines, count, to_line, source_step, ahead
                )
                continue
            for k in range(lines):
                a, b = to_first + k * to_line, source_first + k * source_line
                if not (a | run | to_step) % LINE:
                    for n in range(count):
                        for offset in range(0, run, LINE):
                            if fetches:
                                cpu.prefetch(ahead)
                                ahead, other = other, ahead + stride
                            cpu.stream_line(a + n * to_step + offset, b + n * source_step + offset)
                else:
                    _copy_unaligned(a, b, run, count, to_step, source_step)


@compiled
def _transpose(
    to: int, source: int, item: int, lines: int, count: int, to_line: int, step: int, ahead: int
) -> int:
    """Fill `lines` rows of `count` items each from as many columns. Returns the next `ahead`."""
    side = VECTOR // item
    for k in range(0, lines, side):
        for n in range(0, count, LINE // item):
            for _ in range(side):
                cpu.prefetch(ahead)
                ahead += LINE
            a, b = to + k * to_line + n * item, source + k * item + n * step
            if item == 2:
                cpu.transpose_2(a, to_line, b, step)
            else:
                cpu.transpose_4(a, to_line, b, step)
    return ahead


@compiled
def _copy_unaligned(
    to: int, source: int, run: int, count: int, to_step: int, source_step: int
) -> None:
    # Single elements are too short for a call each.
    if run == 1:
        for n in range(count):
            cpu.move_1(to + n * to_step, source + n * source_step)
    elif run == 2:
        for n in range(count):
            cpu.move_2(to + n * to_step, source + n * source_step)
    elif run == 4:
        for n in range(count):
            cpu.move_4(to + n * to_step, source + n * source_step)
    else:
        for n in range(count):
            cpu.memcpy(to + n * to_step, source + n * source_step, run)
