"""Moves pieces to the front of the pool, so that a kill at any instruction loses none.

A piece's start and its checksum cannot change in one store, and its new place may overlap the old.
So the header notes the move and how far it has come, and the next start finishes it.
"""

import numpy as np

from kvd.store.index import checksums
from kvd.store.index.tables import Tables
from kvd.system.native import compiled, fence, i64


def finish_interrupted(t: Tables, move: np.ndarray, slots: np.ndarray) -> None:
    """Finish the move that the header notes, if any. Raises ValueError if the note is damaged."""
    extent, to, size, done, _ = move[0].item()
    if extent:
        start = int(t.extents["start"][extent]) if extent < t.marks[0]["extents"] else -1
        if not (to <= start <= len(slots) - size and done <= size):
            raise ValueError("a piece was moving out of the pool")
    _finish(t, move, slots)


@compiled
def move_all(
    t: Tables,
    move: np.ndarray,
    slots: np.ndarray,
    extents: np.ndarray,
    places: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Move each piece down to its place, which by then no other piece may have."""
    note = move[0]
    for i in range(len(extents)):
        note.to, note.size, note.done = places[i], sizes[i], 0
        note.checksum = checksums.if_moved(t, extents[i], places[i])
        fence()
        note.extent = extents[i]
        fence()
        _finish(t, move, slots)


@compiled
def _finish(t: Tables, move: np.ndarray, slots: np.ndarray) -> None:
    note = move[0]
    if not note.extent:
        return
    slot = t.extents[note.extent]
    # A granule's source is overwritten only by a later one, so the latest can be copied again.
    for granule in range(i64(note.done), i64(note.size)):
        source, target = slots[i64(slot.start) + granule], slots[i64(note.to) + granule]
        for word in range(len(source)):
            target[word] = source[word]
        fence()
        note.done = granule + 1
        fence()
    slot.start, slot.checksum = note.to, note.checksum
    fence()
    note.extent = 0
    fence()


@compiled
def plan(
    starts: np.ndarray,
    sizes: np.ndarray,
    inside: int,
    room: int,
    order: np.ndarray,
    places: np.ndarray,
) -> None:
    """Give places below `room` to pieces that fit there together, with few moves.

    The first `inside` pieces start below `room`, and are in address order. The others are sorted
    by size. `order` gets the pieces in an order in which they can move, and `places` their places.
    """
    slack = room
    for size in sizes:
        slack -= size
    smallest, largest, end, count = inside, len(starts) - 1, i64(0), 0
    for piece in range(inside + 1):
        start = starts[piece] if piece < inside else room
        while smallest <= largest and end + sizes[smallest] <= start:
            if end + sizes[largest] <= start:
                filler, largest = largest, largest - 1
            else:
                filler, smallest = smallest, smallest + 1
            order[count], places[count] = filler, end
            count, end = count + 1, end + sizes[filler]
        if piece < inside:
            if start - end <= slack:  # else it slides down, to close a gap that nothing fits
                slack, end = slack - (start - end), start
            order[count], places[count] = piece, end
            count, end = count + 1, end + sizes[piece]
