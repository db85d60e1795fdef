"""Keeps unpinned blocks in the order in which they may go.

A block without children stands in the queue of its class and epoch. All others stand in one queue
of parents, which is drawn on only when no childless block can go. So a chain loses its tail first.
Orphans, whose parent is gone, have a queue that goes before all others. Retained blocks whose turn
has come wait in one that goes last.
"""

import numpy as np

from kvd.store.eviction.policy import (
    CLASSES,
    EPOCHS_PER_POOL,
    HORIZON,
    LAST_BLOCK,
    age_of,
    class_of,
)
from kvd.system.native import compiled, i64

_PARENTS, _ORPHANS, _SPARED = range(3)  # the first of an account's queues
_SORTING_STEPS = 8


@compiled
def remove(rows: np.ndarray, block: int) -> None:
    row = rows[block]
    if row.older:
        rows[row.older].newer, rows[row.newer].older = row.newer, row.older
        row.older = row.newer = 0


@compiled
def add(state: np.record, rows: np.ndarray, block: int) -> None:
    """Queue a block that is in no queue."""
    row = rows[block]
    if row.children or is_orphan(rows, block):
        _insert(rows, block, state.heads + (_PARENTS if row.children else _ORPHANS))
        return
    kind, parent = class_of(row.uses, row.growth), parent_of(rows, block)
    if kind == LAST_BLOCK and parent and rows[parent].uses <= 1:
        # One block must not keep a whole prompt that is worth less.
        other, age = class_of(1, rows[parent].growth), EPOCHS_PER_POOL // 2
        kind = other if state.density[other, age] < state.density[kind, age] else kind
    head = _head(state, kind, age_of(state, row))
    state.first[kind] = HORIZON
    place = head
    if rows[rows[head].older].touched > row.touched:
        # A parent that has just lost its last child, and belongs at or near the front.
        place = i64(rows[head].newer)
        for _ in range(_SORTING_STEPS):
            if rows[place].touched < row.touched:
                place = i64(rows[place].newer)
    _insert(rows, block, place)


@compiled
def parent_of(rows: np.ndarray, block: int) -> int:
    parent = i64(rows[block].parent)
    return parent if rows[parent].generation == rows[block].parent_generation else 0


@compiled
def is_orphan(rows: np.ndarray, block: int) -> bool:
    return rows[block].parent != 0 and not parent_of(rows, block)


@compiled
def make_orphan(state: np.record, rows: np.ndarray, block: int) -> None:
    set_parent(state, rows, block, i64(0))
    rows[block].parent, rows[block].parent_generation = block, rows[block].generation ^ 1


@compiled
def set_parent(state: np.record, rows: np.ndarray, block: int, parent: int) -> None:
    """Give a block a parent, or with 0 none. The caller sees to it that no ring forms."""
    former = parent_of(rows, block)
    rows[block].parent, rows[block].parent_generation = parent, rows[parent].generation
    if former and rows[former].children:
        rows[former].children -= 1
        if rows[former].older and not rows[former].children:
            remove(rows, former)
            add(state, rows, former)
    if parent:
        rows[parent].children += 1
        if rows[parent].older:
            # To the front: a chain that outgrows the pool gives way at its end.
            remove(rows, parent)
            _insert(rows, parent, i64(rows[state.heads + _PARENTS].newer))


@compiled
def first(state: np.record, rows: np.ndarray) -> int:
    """The queued block of least hit density, among equals the least recently touched, or 0."""
    block, least = _front(rows, state.heads + _ORPHANS), np.inf
    if block:
        return block
    for kind in range(CLASSES):
        age = state.first[kind]
        if age == HORIZON or (age >= 0 and not _front(rows, _head(state, kind, age))):
            age = state.first[kind] = _first_age(state, rows, kind)
        if age >= 0:
            front, density = _front(rows, _head(state, kind, age)), state.density[kind, age]
            if density < least or (density == least and rows[front].touched < rows[block].touched):
                block, least = front, density
    return block or _front(rows, state.heads + _PARENTS)


@compiled
def spare(state: np.record, rows: np.ndarray, block: int) -> None:
    """Move a block to the queue that goes last. There too, the childless stand in front."""
    head = state.heads + _SPARED
    remove(rows, block)
    _insert(rows, block, head if rows[block].children else i64(rows[head].newer))


@compiled
def first_spared(state: np.record, rows: np.ndarray) -> int:
    return _front(rows, state.heads + _SPARED)


@compiled
def merge_oldest(state: np.record, rows: np.ndarray) -> None:
    """Move the oldest queues' blocks to the second oldest: the next epoch takes those queues."""
    for kind in range(CLASSES):
        oldest = _head(state, kind, HORIZON - 1)
        front = _front(rows, oldest)
        if front:
            head, back = _head(state, kind, HORIZON - 2), rows[oldest].older
            rows[back].newer, rows[rows[head].newer].older = rows[head].newer, back
            rows[head].newer, rows[front].older = front, head
            rows[oldest].older = rows[oldest].newer = oldest
        if state.first[kind] >= 0:
            state.first[kind] = HORIZON


@compiled
def _first_age(state: np.record, rows: np.ndarray, kind: int) -> int:
    found, least = -1, np.inf
    for age in range(HORIZON - 1, -1, -1):
        if state.density[kind, age] < least and _front(rows, _head(state, kind, age)):
            found, least = age, state.density[kind, age]
    return found


@compiled
def _head(state: np.record, kind: int, age: int) -> int:
    return state.heads + _SPARED + 1 + kind * HORIZON + (state.epoch - age) % HORIZON


@compiled
def _front(rows: np.ndarray, head: int) -> int:
    block = i64(rows[head].newer)
    return 0 if block == head else block


@compiled
def _insert(rows: np.ndarray, block: int, before: int) -> None:
    older = rows[before].older
    rows[block].older, rows[block].newer = older, before
    rows[older].newer = rows[before].older = block
