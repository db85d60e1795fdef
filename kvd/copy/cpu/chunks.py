"""Copies that wait for a thread, and the chunks in which threads take them."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvd.geometry.plan import COLUMNS, PAGE, SLOT, Move, Plan

# Between chunks a thread needs the GIL, so they start large. They shrink toward the queue's end,
# so that the threads finish together.
_LARGEST_CHUNK = 16 << 20
_SMALLEST_CHUNK = 2 << 20
_LARGEST_LONE_CHUNK = 64 << 20
# The processor fetches ahead within this much, so what lies so near comes into its cache anyway.
_NEAR = 4096
_LEAST_JOINED = 8 << 20  # less is copied sooner than it is joined
_MOST_JOINED = 16  # each one delays the others
_SEARCHED = 32


class Job:
    """A put or a get. It ends with the last of its chunks."""

    def __init__(self, tenant: str, size: int, done: Callable[[Exception | None], None]) -> None:
        self.tenant = tenant
        self.size = size
        self.done = done
        self.chunks = 0  # waiting or running
        self.error: Exception | None = None
        self.abandoned = False


class Chunk(NamedTuple):
    """Steps of a move. A step is one row of its plan for one key. Its jobs have rows in turn."""

    jobs: tuple[Job, ...]
    move: Move
    start: int
    stop: int

    @property
    def size(self) -> int:
        return (self.stop - self.start) * self.move.plan.size // len(self.move.plan.rows)


class Chunks:
    """A queue of chunks. The caller holds a lock."""

    def __init__(self) -> None:
        self._waiting: deque[Chunk] = deque()
        self._size = 0

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def threads_wanted(self) -> int:
        return max(len(self), self._size // _SMALLEST_CHUNK)

    def add(self, job: Job, move: Move) -> None:
        self._insert(len(self), _whole((job,), move))

    def join(self, job: Job, move: Move) -> None:
        """As `add`, for a get. If another reads the same memory, the two go through it together.

        Replicas and context-parallel ranks then cost one read of the pool, not one each.
        """
        if move.size >= _LEAST_JOINED:
            for place, other in enumerate(itertools.islice(self._waiting, _SEARCHED)):
                if keys := _keys_shared(other, move):
                    return self._join(place, job, move, keys)
        self.add(job, move)

    def take(self, threads: int, is_lone: bool = False) -> Chunk:
        """A chunk `is_lone` if nobody would have to wait for its end."""
        largest = _LARGEST_LONE_CHUNK if is_lone else _LARGEST_CHUNK
        size = min(max(self._size // (2 * threads), _SMALLEST_CHUNK), largest)
        jobs, move, start, stop = chunk = self._remove(0)
        end = start + max(size * len(move.plan.rows) // max(move.plan.size, 1), 1)
        if end >= stop:
            return chunk
        self.put_back(Chunk(jobs, move, end, stop))
        return Chunk(jobs, move, start, end)

    def put_back(self, chunk: Chunk) -> None:
        self._insert(0, chunk)

    def _join(self, place: int, job: Job, move: Move, keys: int) -> None:
        """Join the last `keys` keys of a waiting chunk and of a new move."""
        jobs, theirs, start, stop = self._remove(place)
        ends = _keys(theirs, slice(-keys, None)), _keys(move, slice(-keys, None))
        self._insert(place, _whole((*jobs, job), _interleaved(*ends)))
        head = _keys(theirs, slice(-keys))
        self._insert(place, Chunk(jobs, head, start, stop - keys * len(theirs.plan.rows)))
        self.add(job, _keys(move, slice(-keys)))
        for one in jobs:
            one.chunks -= 1

    def _insert(self, place: int, chunk: Chunk) -> None:
        if chunk.start < chunk.stop:
            self._waiting.insert(place, chunk)
            self._size += chunk.size
            for job in chunk.jobs:
                job.chunks += 1

    def _remove(self, place: int) -> Chunk:
        chunk = self._waiting[place]
        del self._waiting[place]
        self._size -= chunk.size
        return chunk


def _whole(jobs: tuple[Job, ...], move: Move) -> Chunk:
    return Chunk(jobs, move, 0, len(move.plan.rows) * len(move.slots))


def _keys(move: Move, keys: slice) -> Move:
    return Move(move.plan, move.slots[keys], move.pages[keys])


def _keys_shared(waiting: Chunk, move: Move) -> int:
    """For how many keys at their ends the two read the same memory, row by row. 0 if too few."""
    theirs, riders = waiting.move, len(waiting.jobs)
    if theirs.slots[-1] != move.slots[-1] or riders == _MOST_JOINED:
        return 0
    rows = theirs.plan.rows
    keys = min((waiting.stop - waiting.start) // len(rows), len(move.slots))
    if (
        keys * move.plan.size < _LEAST_JOINED
        or waiting.stop != len(rows) * len(theirs.slots)
        or len(rows) != riders * len(move.plan.rows)
        or (abs(rows[::riders, SLOT] - move.plan.rows[:, SLOT]) >= _NEAR).any()
        or not np.array_equal(theirs.slots[-keys:], move.slots[-keys:])
    ):
        return 0
    return keys


def _interleaved(first: Move, second: Move) -> Move:
    """One move for two of the same slots. `first` may be several, interleaved already."""
    count = len(second.plan.rows)
    rows = np.hstack([first.plan.rows.reshape(count, -1, COLUMNS), second.plan.rows[:, None]])
    rows[:, -1, PAGE] += first.pages.shape[1]
    plan = Plan(rows.reshape(-1, COLUMNS), first.plan.size + second.plan.size)
    return Move(plan, first.slots, np.hstack([first.pages, second.pages]))
