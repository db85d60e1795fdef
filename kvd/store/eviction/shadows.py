"""Runs each way to rank blocks as a shadow cache, and makes the pool follow the one that hits most.

A shadow names no blocks. It knows what share it would have kept of each cohort, which is all blocks
of one class that were last touched in one epoch. So it costs the same for a pool of any size.
"""

import numpy as np

from kvd.store.eviction.policy import (
    AGE_BINS,
    AGE_EDGES,
    CAREFUL,
    CLASSES,
    EPOCHS_PER_POOL,
    HORIZON,
    SHADOWS,
)
from kvd.system.native import compiled

_EDGES = np.array(AGE_EDGES)
_DECAY = 1 - 1 / (4 * EPOCHS_PER_POOL)


@compiled
def count_reuse(state: np.record, kind: int, age: int) -> None:
    if 0 < age < HORIZON - 1:  # what was touched in this epoch, all have
        for shadow in range(SHADOWS):
            state.hits[shadow] += state.kept[shadow, kind, (state.epoch - age) % HORIZON]


@compiled
def begin_epoch(state: np.record) -> None:
    for shadow in range(SHADOWS):
        state.hits[shadow] *= _DECAY
        for kind in range(CLASSES):
            state.kept[shadow, kind, state.epoch % HORIZON] = 1


@compiled
def evict(state: np.record, blocks: int) -> None:
    """Cut each shadow down to so many blocks."""
    for shadow in range(SHADOWS):
        _evict(state, state.ranks[shadow], state.kept[shadow], blocks)


@compiled
def follow_leader(state: np.record, blocks: int) -> None:
    """Fill in `state.density`. The careful shadow leads, unless another is clearly ahead."""
    # A few hits say nothing: new blocks can pass for ghosts.
    leader, most = CAREFUL, 1.01 * state.hits[CAREFUL] + 3 + blocks / 1024
    for shadow in range(SHADOWS):
        if state.hits[shadow] > most:
            leader, most = shadow, state.hits[shadow]
    for kind in range(CLASSES):
        for i in range(AGE_BINS):
            for age in range(_EDGES[i], _EDGES[i + 1]):
                state.density[kind, age] = state.ranks[leader, kind, i]


@compiled
def _evict(state: np.record, ranks: np.ndarray, kept: np.ndarray, blocks: int) -> None:
    cohorts, held, epoch, excess = state.cohorts, state.held, state.epoch, -1.0 * blocks
    for kind in range(CLASSES):
        for i in range(AGE_BINS):
            count = 0.0
            for age in range(_EDGES[i], _EDGES[i + 1]):
                place = (epoch - age) % HORIZON
                count += max(cohorts[kind, place], 0) * kept[kind, place]
            held[i, kind] = count
            excess += count
    while excess > 0:
        # The lowest rank goes, and the oldest among equals. Classes that tie give equal shares.
        least, at, tied = np.inf, -1, 0.0
        for i in range(AGE_BINS - 1, -1, -1):
            for kind in range(CLASSES):
                if held[i, kind] and ranks[kind, i] < least:
                    least, at, tied = ranks[kind, i], i, held[i, kind]
                elif i == at and ranks[kind, i] == least:
                    tied += held[i, kind]
        if at < 0:
            return
        for kind in range(CLASSES):
            if held[at, kind] and ranks[kind, at] == least:
                _take(cohorts[kind], kept[kind], epoch, at, held[at, kind] * excess / tied)
                held[at, kind] = 0
        excess -= tied


@compiled
def _take(cohorts: np.ndarray, kept: np.ndarray, epoch: int, at: int, count: float) -> None:
    """Drop up to so many blocks from one bin of ages, the oldest first."""
    for age in range(_EDGES[at + 1] - 1, _EDGES[at] - 1, -1):
        place = (epoch - age) % HORIZON
        there = max(cohorts[place], 0) * kept[place]
        if there > count:
            kept[place] *= 1 - count / there
            return
        kept[place], count = 0, count - there
