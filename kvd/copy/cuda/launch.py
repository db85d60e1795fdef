"""What the kernel is told for a move. Nothing here calls CUDA or Triton."""

from typing import NamedTuple

import numpy as np

from kvd.copy.cuda.packing import MAX_ROWS
from kvd.copy.cuda.routes import MAX_INDICES
from kvd.geometry.plan import COLUMNS, LOOPS, PAGE, RUN, Move

TILE = 1024  # words that one program copies
WARPS = 4
# Triton adds pointers to scratch memory after a kernel's own five arguments. They may be null.
ARGUMENTS = 8
TABLE_BYTES = 8 * (MAX_ROWS * COLUMNS + MAX_INDICES)

# Every column but the page's position and the loops' counts is in bytes.
_IN_BYTES = [c for c in range(COLUMNS) if c != PAGE and c not in range(LOOPS, COLUMNS, 3)]


class Launch(NamedTuple):
    table: np.ndarray  # the plan's rows, then for each key its slot and its pages
    grid: tuple[int, int]
    numbers: tuple[int, int, int, int]  # the kernel's arguments after the table


def launch_of(move: Move, to_pool: bool) -> Launch:
    rows = move.plan.rows
    # The widest word to which every address, stride and run is aligned.
    ones = int(np.bitwise_or.reduce(rows[:, _IN_BYTES], None) | np.bitwise_or.reduce(move.slots))
    width = min(ones & -ones, 8)
    longest = int((rows[:, LOOPS::3].prod(axis=1) * rows[:, RUN]).max()) // width
    keys = np.column_stack([move.slots, move.pages])
    return Launch(
        np.concatenate([rows.ravel(), keys.ravel()]),
        (len(rows) * len(keys), -(-longest // TILE)),
        (len(rows), keys.shape[1], width, int(to_pool)),
    )
