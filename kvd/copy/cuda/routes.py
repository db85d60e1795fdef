"""Chooses the way that a move takes, and cuts it into batches. Nothing here calls CUDA.

    worker --[kernel]-- device buffer --[DMA]-- bounce buffer --[CPU]-- slot

Every route has the DMA step. Without the kernel it starts at the worker's pages, and without the
bounce buffer it ends in the slots.
"""

from collections.abc import Iterator
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from kvd.copy.cuda.packing import SLOT_SIDE, WORKER_SIDE, Part, mean_run, parts_of, slot_ends
from kvd.geometry.plan import Move, Plan, runs_of

# An entry costs a DMA engine about 0.6 us, in which PCIe 5 moves this much.
LONG_RUN = 32 << 10
# Without batches each entry is a call from Python, which takes some ten times as long.
LONG_RUN_UNBATCHED = 256 << 10
BUFFER_BYTES = 32 << 20
# Page numbers and addresses in one batch. With its rows, they are what a kernel is told.
MAX_INDICES = 1 << 16
_MAX_ENTRIES = 8192


class Pinned(NamedTuple):
    """Host memory that DMA can reach. It is pinned in chunks, and no copy may span two."""

    address: int
    size: int
    chunk: int

    def holds(self, move: Move) -> bool:
        end = move.slots.max() + _facts(move.plan).slot_extent
        return bool(self.address <= move.slots.min() and end <= self.address + self.size)


class Buffers(NamedTuple):
    device: int
    bounce: int


class Steps(NamedTuple):
    """A put runs these from first to last, and a get from last to first."""

    kernel: Move | None
    copies: np.ndarray  # rows of (device address, host address, bytes)
    cpu: Move | None


class Terms(NamedTuple):
    """What decides a move's route and batches, beside its plan."""

    mover: str  # auto, dma or kernel
    pinned: Pinned
    allocations: np.ndarray  # where the worker's begin, in order. No copy may span two either.
    long_run: int = LONG_RUN
    buffer_bytes: int = BUFFER_BYTES


class Batch(NamedTuple):
    """As much of a move as fits the buffers."""

    part: Part
    slots: np.ndarray
    pages: np.ndarray
    terms: Terms
    kernel: bool
    bounce: bool

    @property
    def route(self) -> str:
        return ("kernel" if self.kernel else "dma") + ("-bounce" if self.bounce else "")

    @property
    def size(self) -> int:
        return self.part.whole.size * len(self.slots)

    def steps(self, buffers: Buffers) -> Steps:
        part, slots, pages = self.part, self.slots, self.pages
        places = np.arange(len(slots)) * part.whole.size
        on_device, bounced = buffers.device + places, buffers.bounce + places
        if self.kernel and self.bounce:
            runs = np.array([[buffers.device, buffers.bounce, self.size]], np.int64)
        elif self.kernel:
            runs = runs_of(Move(part.far, slots, on_device[:, None]))
        elif self.bounce:
            runs = runs_of(Move(part.near, bounced, pages))
        else:
            runs = runs_of(Move(part.whole, slots, pages))
        if not self.kernel:
            runs = _cut(runs, 0, self.terms.allocations)
        if not self.bounce:
            address, size, chunk = self.terms.pinned
            runs = _cut(runs, 1, np.arange(address, address + size, chunk))
        return Steps(
            Move(part.near, on_device, pages) if self.kernel else None,
            runs,
            Move(part.far, slots, bounced[:, None]) if self.bounce else None,
        )


def batches_of(move: Move, to_pool: bool, terms: Terms) -> Iterator[Batch]:
    if not move.size:
        return
    facts, reachable = _facts(move.plan), terms.pinned.holds(move)
    short = facts.worker_run < terms.long_run
    kernel = terms.mover == "kernel" or (terms.mover == "auto" and short)
    if kernel:
        direct = reachable and facts.slot_run >= terms.long_run
        run = facts.slot_run if direct else terms.buffer_bytes
    else:
        direct = reachable and facts.run >= min(terms.long_run, facts.worker_run)
        run = facts.run if direct else facts.worker_run
    limit = min(terms.buffer_bytes, int(run * _MAX_ENTRIES))
    side = SLOT_SIDE if kernel or direct else WORKER_SIDE
    for part in _parts(move.plan, side, limit, to_pool)[1]:
        keys = min(limit // part.whole.size, MAX_INDICES // (move.pages.shape[1] + 1))
        for start in range(0, len(move.slots), keys):
            some = slice(start, start + keys)
            yield Batch(part, move.slots[some], move.pages[some], terms, kernel, not direct)


def _cut(runs: np.ndarray, column: int, edges: np.ndarray) -> np.ndarray:
    """Cut runs where the addresses in `column` pass one of `edges`."""
    edges = np.append(edges, np.iinfo(np.int64).max)
    done: list[np.ndarray] = []
    while True:
        room = edges[np.searchsorted(edges, runs[:, column], "right")] - runs[:, column]
        over = runs[:, 2] > room
        if not over.any():
            return np.concatenate([*done, runs]) if done else runs
        rest = runs[over] + room[over, None] * np.array([1, 1, -1])
        runs[over, 2] = room[over]
        done.append(runs)
        runs = rest


class _Facts(NamedTuple):
    plan: Plan
    run: float  # the mean length of what is dense on both sides
    worker_run: float  # and of what is dense on one
    slot_run: float
    slot_extent: int


def _cache(plans_per_entry: int) -> Any:
    """By a plan's id, which stays its own because the plan is the first item of each value."""
    return cached(
        LRUCache(64 << 20, lambda value: plans_per_entry * (value[0].rows.nbytes + 1024)),
        lambda plan, *rest: (id(plan), *rest),
        Lock(),
    )


@_cache(1)
def _facts(plan: Plan) -> _Facts:
    by_worker = parts_of(plan, WORKER_SIDE, plan.size, True)
    by_slot = parts_of(plan, SLOT_SIDE, plan.size, True)
    run = mean_run([part.whole for part in by_slot])
    return _Facts(
        plan,
        run,
        max(run, mean_run([part.near for part in by_worker])),
        max(run, mean_run([part.far for part in by_slot])),
        int(slot_ends(plan.rows).max()),
    )


@_cache(4)
def _parts(plan: Plan, side: int, limit: int, to_pool: bool) -> tuple[Plan, list[Part]]:
    return plan, parts_of(plan, side, limit, to_pool)
