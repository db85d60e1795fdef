"""Chooses the way that a move takes, and cuts it into batches. Nothing here calls CUDA.

    worker --[kernel]-- device buffer --[DMA]-- bounce buffer --[CPU]-- slot

Every route has the DMA step. Without the kernel it starts at the worker's pages, and without the
bounce buffer it ends in the slots.
"""

from collections.abc import Iterator
from functools import lru_cache
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from kvd.copy.cuda.copy_list import NO_EDGES, copy_list
from kvd.copy.cuda.packing import SLOT_SIDE, WORKER_SIDE, Part, mean_run, parts_of, slot_ends
from kvd.geometry.plan import Move, Plan

# An entry costs a DMA engine about 0.6 us, in which PCIe 5 moves this much.
LONG_RUN = 32 << 10
# Without batches each entry is a call from Python, which takes some ten times as long.
LONG_RUN_UNBATCHED = 256 << 10
BUFFER_BYTES = 32 << 20
# Page numbers and addresses in one batch. With its rows, they are what a kernel is told.
MAX_INDICES = 1 << 16
_MAX_ENTRIES = 8192
# Plain DMA needs no buffer. Its batches are larger, and still end within milliseconds.
_BUFFERS_IN_DIRECT_BATCH = 8


def long_run(batched: bool) -> int:
    return LONG_RUN if batched else LONG_RUN_UNBATCHED


def shortest_direct_run(long: int) -> int:
    """DMA at half the link's rate still beats a kernel, which takes turns with the engine's."""
    return long // 2


class Pinned(NamedTuple):
    """Host memory that DMA can reach. It is pinned in chunks, and no copy may span two."""

    address: int
    size: int
    chunk: int

    def holds(self, move: Move) -> bool:
        end = move.slots.max() + _facts(move.plan).slot_extent
        return bool(self.address <= move.slots.min() and end <= self.address + self.size)

    def edges(self) -> np.ndarray:
        return _chunk_starts(self)


@lru_cache(1)
def _chunk_starts(pinned: Pinned) -> np.ndarray:
    return np.arange(pinned.address, pinned.address + pinned.size, pinned.chunk)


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
    """As much of a move as is given to the device at once."""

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
        allocations, chunks = self.terms.allocations, self.terms.pinned.edges()
        if not self.kernel and not self.bounce:
            return Steps(None, copy_list(Move(part.whole, slots, pages), allocations, chunks), None)
        places = np.arange(len(slots)) * part.whole.size
        on_device, bounced = buffers.device + places, buffers.bounce + places
        if self.kernel and self.bounce:
            runs = np.array([[buffers.device, buffers.bounce, self.size]], np.int64)
        elif self.kernel:
            runs = copy_list(Move(part.far, slots, on_device[:, None]), NO_EDGES, chunks)
        else:
            runs = copy_list(Move(part.near, bounced, pages), allocations, NO_EDGES)
        return Steps(
            Move(part.near, on_device, pages) if self.kernel else None,
            runs,
            Move(part.far, slots, bounced[:, None]) if self.bounce else None,
        )


def batches_of(move: Move, to_pool: bool, terms: Terms) -> Iterator[Batch]:
    """The route is chosen once for a move, and what follows from its plan is kept."""
    if not move.size:
        return
    facts, reachable = _facts(move.plan), terms.pinned.holds(move)
    straight = reachable and facts.run >= shortest_direct_run(terms.long_run)
    short = facts.worker_run < terms.long_run and not straight
    kernel = terms.mover == "kernel" or (terms.mover == "auto" and short)
    if kernel:
        direct = reachable and facts.slot_run >= terms.long_run
        run = facts.slot_run if direct else terms.buffer_bytes
    else:
        direct = straight or (reachable and facts.run >= facts.worker_run)
        run = facts.run if direct else facts.worker_run
    buffers = _BUFFERS_IN_DIRECT_BATCH if direct and not kernel else 1
    limit = min(buffers * terms.buffer_bytes, int(run * _MAX_ENTRIES))
    side = SLOT_SIDE if kernel or direct else WORKER_SIDE
    for part in _parts(move.plan, side, limit, to_pool)[1]:
        keys = min(limit // part.whole.size, MAX_INDICES // (move.pages.shape[1] + 1))
        for start in range(0, len(move.slots), keys):
            some = slice(start, start + keys)
            yield Batch(part, move.slots[some], move.pages[some], terms, kernel, not direct)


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
