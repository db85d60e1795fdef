"""Lists a move as the entries that a DMA engine takes. It is compiled, and runs without the GIL."""

import numpy as np

from kvd.geometry.plan import LOOPS, PAGE, PAGE_STRIDE, RUN, SLOT, WORKER, Move
from kvd.system.native import compiled, i64

NO_EDGES = np.zeros(0, np.int64)

_FAR = np.iinfo(np.int64).max


def copy_list(move: Move, worker_edges: np.ndarray, slot_edges: np.ndarray) -> np.ndarray:
    """Rows of (worker address, slot address, bytes). Each column is contiguous, as CUDA wants it.

    Neighbours are merged, and no entry passes an edge. Edges are addresses, ascending.
    """
    rows, slots, pages = (np.ascontiguousarray(a) for a in (move.plan.rows, move.slots, move.pages))
    room = int(rows[:, LOOPS::3].prod(axis=1).sum()) * len(slots) + len(worker_edges) + 64
    while True:
        columns = np.empty((3, room), np.int64)
        if (count := _fill(rows, slots, pages, worker_edges, slot_edges, columns)) >= 0:
            return columns[:, :count].T
        room *= 2


@compiled
def _fill(
    rows: np.ndarray,
    slots: np.ndarray,
    pages: np.ndarray,
    worker_edges: np.ndarray,
    slot_edges: np.ndarray,
    out: np.ndarray,
) -> int:
    """Returns how many entries there are, or -1 if `out` has no room for them."""
    count, worker_end, slot_end = 0, i64(-1), i64(-1)
    # The edges around the last address on each side, between which the next one mostly lies too.
    worker_low = worker_high = slot_low = slot_high = i64(0)
    for key in range(len(slots)):
        for row in rows:
            first_worker = row[WORKER] + pages[key, row[PAGE]] * row[PAGE_STRIDE]
            for index in range(row[LOOPS] * row[LOOPS + 3] * row[LOOPS + 6] * row[LOOPS + 9]):
                worker, slot, rest, at = first_worker, slots[key] + row[SLOT], index, LOOPS + 9
                while rest:
                    rest, step = divmod(rest, row[at])
                    worker, slot, at = (
                        worker + step * row[at + 1],
                        slot + step * row[at + 2],
                        at - 3,
                    )
                left = row[RUN]
                while left:
                    if not worker_low <= worker < worker_high:
                        worker_low, worker_high = _between(worker_edges, worker)
                    if not slot_low <= slot < slot_high:
                        slot_low, slot_high = _between(slot_edges, slot)
                    size = min(left, worker_high - worker, slot_high - slot)
                    at_edge = worker == worker_low or slot == slot_low
                    if worker == worker_end and slot == slot_end and not at_edge:
                        out[2, count - 1] += size
                    elif count == out.shape[1]:
                        return -1
                    else:
                        out[0, count], out[1, count], out[2, count] = worker, slot, size
                        count += 1
                    worker, slot, left = worker + size, slot + size, left - size
                    worker_end, slot_end = worker, slot
    return count


@compiled
def _between(edges: np.ndarray, address: int) -> tuple[int, int]:
    """The last edge up to an address, and the first one past it."""
    low, high = 0, len(edges)
    while low < high:
        middle = (low + high) >> 1
        if edges[middle] <= address:
            low = middle + 1
        else:
            high = middle
    return edges[low - 1] if low else i64(0), edges[low] if low < len(edges) else i64(_FAR)
