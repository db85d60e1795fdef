"""Keeps unpinned blocks in the order in which they may go.

A block without children stands in the queue of its class and epoch. All others stand in one queue
of parents, which is drawn on only when no childless block can go. So a chain loses its tail first.
Orphans, whose parent is gone, have a queue that goes before all others. Unfinished blocks wait in
one that goes just before the parents, and retained blocks whose turn has come in the very last.
"""

import numpy as np

from kvd.store.eviction.classes import CLASSES, EPOCHS_PER_POOL, LAST_BLOCK, class_of
from kvd.store.eviction.policy import AGE_BINS, AGE_EDGES, BIN_OF, HORIZON, age_of
from kvd.system.native import compiled, i64

_PARENTS, _ORPHANS, _UNFINISHED, _SPARED = range(4)  # the first of an account's queues
_SORTING_STEPS = 8
_EDGES = np.array(AGE_EDGES)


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
    kind, parent = class_of(row.uses, row.trait), parent_of(rows, block)
    if kind == LAST_BLOCK and parent and rows[parent].uses <= 1:
        # One block must not keep a whole prompt that is worth less.
        other, at = class_of(1, rows[parent].trait), BIN_OF[EPOCHS_PER_POOL // 2]
        kind = other if state.density[other, at] < state.density[kind, at] else kind
    head = head_of(state, kind, age_of(state, row))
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
def add_unfinished(state: np.record, rows: np.ndarray, block: int) -> None:
    """As `add`, for a block that waits for more ranks or layers. A chain's end keeps the rest."""
    if rows[block].children or is_orphan(rows, block):
        add(state, rows, block)
    else:
        _insert(rows, block, state.heads + _UNFINISHED)


@compiled
def first_unfinished(state: np.record, rows: np.ndarray) -> int:
    return _front(rows, state.heads + _UNFINISHED)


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
        if age < 0 or (age < HORIZON and state.density[kind, BIN_OF[age]] > least):
            continue  # even if that age has no block left: the others rank no lower
        if age == HORIZON or not _front(rows, head_of(state, kind, age)):
            age = state.first[kind] = _first_age(state, rows, kind)
        if age >= 0:
            front, density = (
                _front(rows, head_of(state, kind, age)),
                state.density[kind, BIN_OF[age]],
            )
            if density < least or (density == least and rows[front].touched < rows[block].touched):
                block, least = front, density
    return block or first_unfinished(state, rows) or _front(rows, state.heads + _PARENTS)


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
        oldest = head_of(state, kind, HORIZON - 1)
        front = _front(rows, oldest)
        if front:
            head, back = head_of(state, kind, HORIZON - 2), rows[oldest].older
            rows[back].newer, rows[rows[head].newer].older = rows[head].newer, back
            rows[head].newer, rows[front].older = front, head
            rows[oldest].older = rows[oldest].newer = oldest
        if state.first[kind] >= 0:
            state.first[kind] = HORIZON


@compiled
def _first_age(state: np.record, rows: np.ndarray, kind: int) -> int:
    found, least = -1, np.inf
    for i in range(AGE_BINS - 1, -1, -1):
        age = _EDGES[i + 1] - 1
        while state.density[kind, i] < least and age >= _EDGES[i]:
            if _front(rows, head_of(state, kind, age)):
                found, least = age, state.density[kind, i]
            age -= 1
    return found


@compiled
def head_of(state: np.record, kind: int, age: int) -> int:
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
