"""The strided copies between a slot and a worker's pages.

A plan is an int64 table. Each row is four nested loops around a copy of RUN bytes:

    worker side:  WORKER + pages[key, PAGE] * PAGE_STRIDE + sum(index * worker stride)
    slot side:    slots[key] + SLOT + sum(index * slot stride)

From column LOOPS on, each loop has (count, worker stride, slot stride), the outermost first.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from kvd.geometry.layout import Layout, Strides, View, slot_layout
from kvd.geometry.piece import Frame, cut
from kvd.geometry.region import Region, bits, members, positions

WORKER, PAGE_STRIDE, PAGE, SLOT, RUN, LOOPS = range(6)
DEPTH = 4
COLUMNS = LOOPS + 3 * DEPTH
LONG_RUN = 4096  # a processor writes runs of this size as quickly in any order


class Plan(NamedTuple):
    rows: np.ndarray
    size: int  # bytes for each key


class Move(NamedTuple):
    """A plan, to be run for some keys."""

    plan: Plan
    slots: np.ndarray  # int64 [key]: the address of its slot
    pages: np.ndarray  # int64 [key, page]: its page numbers

    @property
    def size(self) -> int:
        return self.plan.size * len(self.slots)


class _Stretch(NamedTuple):
    """Evenly spaced positions on one axis, in a page of the worker and one of the slot."""

    page: int
    slot_page: int
    worker: int
    slot: int
    length: int = 1
    worker_step: int = 1
    slot_step: int = 1


# Bounded in bytes: every length of a short block has a plan, and deep models have long ones.
_plans: "LRUCache[Any, Plan]" = LRUCache(64 << 20, lambda plan: plan.rows.nbytes + 4096)
_plans_lock = Lock()


def forget_plans(layout: Layout) -> None:
    """Free the plans of a worker that has gone."""
    with _plans_lock:
        for key in [key for key in _plans if key[0] is layout]:
            del _plans[key]


@cached(_plans, lambda *key: key, _plans_lock)
def plan_of(layout: Layout, frame: Frame, part: Region, to_pool: bool) -> Plan:
    """How to copy `part`, which both sides hold. Loops run in the order of the destination."""
    return _new_plan(layout, frame, part, to_pool)


@cached(_plans, lambda *key: key, _plans_lock)
def cpu_get_plan(layout: Layout, frame: Frame, part: Region) -> Plan:
    """As `plan_of` for a get. If its runs are long, it reads the slot from start to end."""
    plan = _new_plan(layout, frame, part, False)
    if plan.rows[:, RUN].min() < LONG_RUN:
        return plan
    return _new_plan(layout, frame, part, True, by_slot=True)


def _new_plan(
    layout: Layout, frame: Frame, part: Region, to_pool: bool, by_slot: bool = False
) -> Plan:
    if frame.packing:
        part = _whole_pages(layout, frame, part)
    slot = slot_layout(frame)
    heads = _stretches(part.heads, layout.region.heads, frame.region.heads)
    page_sizes = layout.page_tokens, slot.page_tokens
    tokens = _stretches(part.tokens, layout.region.tokens, frame.region.tokens, *page_sizes)
    templates: dict[tuple[int, ...], np.ndarray] = {}
    tables = []
    for layer in members(part.layers).tolist():
        (home,) = slot.views[layer]
        for view in layout.views[layer]:
            # Layers mostly differ in their addresses alone.
            if view[1:] not in templates:
                rows = _rows(layout, view, Strides(*home[3:]), heads, tokens, to_pool, by_slot)
                templates[view[1:]] = np.fromiter(chain.from_iterable(rows), np.int64).reshape(
                    -1, COLUMNS
                )
            table = templates[view[1:]].copy()
            table[:, WORKER] += view[0]
            table[:, SLOT] += home[0]
            tables.append(table)
    return Plan(np.concatenate(tables), frame.space.bytes_of(part))


def runs_of(move: Move) -> np.ndarray:
    """A move as int64 rows of (worker address, slot address, bytes), with neighbours merged.

    This is the form that DMA engines and networks take. Runs are in the order of the plan.
    """
    rows = move.plan.rows
    counts = rows[:, LOOPS::3]
    per_row = counts.prod(axis=1)
    row = np.repeat(np.arange(len(rows)), per_row)
    rest = np.arange(len(row)) - np.repeat(np.cumsum(per_row) - per_row, per_row)
    worker, slot = rows[row, WORKER], rows[row, SLOT]
    for loop in reversed(range(DEPTH)):
        rest, index = np.divmod(rest, counts[row, loop])
        worker += index * rows[row, LOOPS + 3 * loop + 1]
        slot += index * rows[row, LOOPS + 3 * loop + 2]
    runs = np.empty((len(move.slots), len(row), 3), np.int64)
    runs[..., 0] = worker + move.pages[:, rows[row, PAGE]] * rows[row, PAGE_STRIDE]
    runs[..., 1] = slot + move.slots[:, None]
    runs[..., 2] = rows[row, RUN]
    return merged(runs.reshape(-1, 3))


# At most 1,024 entries: pairs of frames are countless, and each key keeps its two alive.
@cached(LRUCache(32 << 20, lambda runs: max(runs.nbytes, 32 << 10)), lambda *key: key, Lock())
def runs_between(frame: Frame, target: Frame, length: int) -> np.ndarray:
    """The runs that copy one block from a slot to a narrower one, as offsets into the two."""
    own = slot_layout(frame)
    plan = _new_plan(own, target, cut(frame.space, target.region, length), True)
    runs = runs_of(Move(plan, np.zeros(1, np.int64), np.arange(own.page_count)[None]))
    return merged(runs[runs[:, 1].argsort()])


def merged(runs: np.ndarray) -> np.ndarray:
    """Join each run to the one before it, where it continues that one on both sides."""
    if len(runs) < 2:
        return runs
    continues = (runs[1:, :2] == runs[:-1, :2] + runs[:-1, 2:]).all(axis=1)
    starts = np.flatnonzero(np.concatenate([[True], ~continues]))
    joined = runs[starts]
    joined[:, 2] = np.add.reduceat(runs[:, 2], starts)
    return joined


def _whole_pages(layout: Layout, frame: Frame, part: Region) -> Region:
    """Packed pages cannot be cut, since kvd does not know where a token lies in one."""
    size = frame.packing.page_tokens if frame.packing else 1
    tokens = members(frame.region.tokens)
    pages = positions(part.tokens, frame.region.tokens) // size
    touched = np.isin(np.arange(len(tokens)) // size, pages)
    return part._replace(tokens=bits(tokens[touched].tolist()) & layout.region.tokens)


@lru_cache(1024)
def _stretches(
    part: int, worker: int, slot: int, page_size: int = 1 << 30, slot_page_size: int = 1 << 30
) -> tuple[_Stretch, ...]:
    found: list[_Stretch] = []
    pairs = zip(positions(part, worker).tolist(), positions(part, slot).tolist(), strict=True)
    for position, slot_position in pairs:
        page, index = divmod(position, page_size)
        slot_page, home = divmod(slot_position, slot_page_size)
        last = found[-1] if found and found[-1][:2] == (page, slot_page) else None
        if last and last.length == 1:
            found[-1] = _Stretch(*last[:4], 2, index - last.worker, home - last.slot)
        elif last and (index, home) == (
            last.worker + last.length * last.worker_step,
            last.slot + last.length * last.slot_step,
        ):
            found[-1] = last._replace(length=last.length + 1)
        else:
            found.append(_Stretch(page, slot_page, index, home))
    return tuple(found)


def _rows(
    layout: Layout,
    view: View,
    slot: Strides,
    heads: tuple[_Stretch, ...],
    tokens: tuple[_Stretch, ...],
    to_pool: bool,
    by_slot: bool,
) -> Iterator[list[int]]:
    _, first_plane, planes, *strides = view
    worker = Strides(*strides)
    # K and V that interleave are copied together, so that each cache line is visited once.
    sides = (worker, slot) if by_slot else (worker,)
    together = planes if any(s.plane < max(s.head, s.token) for s in sides) else 1
    for plane in range(0, planes, together):
        for t in tokens:
            for h in heads:
                loops = [
                    (together, worker.plane, slot.plane),
                    (h.length, h.worker_step * worker.head, h.slot_step * slot.head),
                    (t.length, t.worker_step * worker.token, t.slot_step * slot.token),
                    (layout.space.group.head_dim, worker.dim, slot.dim),
                ]
                yield [
                    plane * worker.plane + h.worker * worker.head + t.worker * worker.token,
                    worker.page,
                    t.page,
                    (first_plane + plane) * slot.plane
                    + t.slot_page * slot.page
                    + h.slot * slot.head
                    + t.slot * slot.token,
                    *nest(loops, layout.space.item_size, to_pool),
                ]


def nest(loops: list[tuple[int, int, int]], run: int, to_pool: bool) -> list[int]:
    """The run's length and the loops around it. Loops dense on both sides join the run."""
    kept = []
    for count, worker, slot in sorted(loops, key=lambda loop: loop[2 if to_pool else 1]):
        if worker == slot == run:
            run *= count
        elif count > 1:
            kept.append((count, worker, slot))
    kept += [(1, 0, 0)] * (DEPTH - len(kept))
    return [run, *(number for loop in reversed(kept) for number in loop)]
