"""Runs each way to rank blocks as a shadow cache, and makes the pool follow the one that hits most.

A shadow names no blocks. It knows what share it would have kept of each cohort, which is all blocks
of one class that were last touched in one epoch. So it costs the same for a pool of any size.
"""

import numpy as np

from kvd.store.eviction.classes import CLASSES, EPOCHS_PER_POOL, LEVEL_STARTS
from kvd.store.eviction.policy import (
    AGE_BINS,
    AGE_EDGES,
    CAREFUL,
    FREQUENT,
    HORIZON,
    PACED,
    PROTECTED,
    RECENT,
    SHADOWS,
)
from kvd.system.native import compiled

_EDGES = np.array(AGE_EDGES)
# The standard deviations by which a shadow must beat PACED to take over. Where LRU is wrong it is
# far behind, so it is seldom ahead by luck.
_DOUBTS = np.full(SHADOWS, 2.0)
_DOUBTS[[RECENT, FREQUENT]] = 0.5, 1.5
_PROMPT = 35  # and so many hits more, as one prompt proves nothing


@compiled
def count_reuse(state: np.record, kind: int, age: int) -> None:
    if 0 < age < HORIZON - 1:  # what was touched in this epoch, all have
        for shadow in range(SHADOWS):
            state.new_hits[shadow] += state.kept[kind, (state.epoch - age) % HORIZON, shadow]


@compiled
def begin_epoch(state: np.record) -> None:
    for kind in range(CLASSES):
        for shadow in range(SHADOWS):
            state.kept[kind, state.epoch % HORIZON, shadow] = 1


@compiled
def evict(state: np.record, blocks: int) -> None:
    """Cut each shadow down to so many blocks. Do it before an epoch ends, so puts go in whole."""
    cohorts, kept, held, epoch = state.cohorts, state.kept, state.held, state.epoch
    for kind in range(CLASSES):
        for i in range(AGE_BINS):
            for shadow in range(SHADOWS):
                held[shadow, i, kind] = 0
            for age in range(_EDGES[i], _EDGES[i + 1]):
                place = (epoch - age) % HORIZON
                if cohorts[kind, place] > 0:
                    for shadow in range(SHADOWS):
                        held[shadow, i, kind] += cohorts[kind, place] * kept[kind, place, shadow]
    for shadow in range(SHADOWS):
        _evict(state, shadow, blocks)


@compiled
def elect(state: np.record, blocks: int, epochs: int) -> None:
    """Choose `state.leader`, after so many more epochs.

    Hits come a prompt at a time, so in a small pool much of a lead is luck, and each change of
    leader drops blocks that were about to hit. PACED leads unless another is clearly ahead of it.
    """
    fills = max(4.0, 16384 / max(blocks, 1))  # for which hits are remembered
    decay, new = (1 - 1 / (EPOCHS_PER_POOL * fills)) ** epochs, state.new_hits
    state.cost_of_care = (state.cost_of_care + new[state.leader] - new[CAREFUL]) * decay
    for shadow in range(SHADOWS):
        state.hits[shadow] = (state.hits[shadow] + new[shadow]) * decay
        state.variance[shadow] = (
            state.variance[shadow] + (new[shadow] - new[PACED]) ** 2
        ) * decay**2
    leader, most = PACED, 3.0  # a few hits say nothing: new blocks can pass for ghosts
    for shadow in range(SHADOWS):
        new[shadow], lead = 0, state.hits[shadow] - state.hits[PACED]
        luck = _PROMPT + _DOUBTS[shadow] * np.sqrt(state.variance[shadow])
        if shadow == FREQUENT and _is_popularity(state):
            luck /= 3
        if shadow != CAREFUL and lead > most and (shadow == state.leader or lead > luck):
            leader, most = shadow, lead
    state.leader = leader


@compiled
def follow_leader(state: np.record, blocks: int, newest: int, must_keep: bool) -> None:
    """Fill in `state.density`. Blocks up to the age `newest` go last, unless that costs hits."""
    ranks = state.ranks
    costs_hits = state.cost_of_care > 0.005 * state.hits[CAREFUL] + 3 + blocks / 1024
    for kind in range(CLASSES):
        for i in range(AGE_BINS):
            ranks[CAREFUL, kind, i] = ranks[state.leader, kind, i]
            state.worth[kind, i] = ranks[state.leader, kind, max(i, 1)]
            if _EDGES[i] <= newest:
                for shadow in range(SHADOWS):
                    if must_keep or shadow == CAREFUL:
                        ranks[shadow, kind, i] = PROTECTED
            state.density[kind, i] = ranks[state.leader if costs_hits else CAREFUL, kind, i]


@compiled
def _is_popularity(state: np.record) -> bool:
    """Whether a third of the hits come from blocks of many uses. Then LFU seldom leads by luck."""
    total, popular = 0.0, 0.0
    for kind in range(CLASSES):
        for i in range(1, AGE_BINS):
            total += state.reused[0, kind, i]
            popular += state.reused[0, kind, i] * (kind >= LEVEL_STARTS[3])
    return 3 * popular > total


@compiled
def _evict(state: np.record, shadow: int, blocks: int) -> None:
    ranks, held, excess = state.ranks[shadow], state.held[shadow], -1.0 * blocks
    for i in range(AGE_BINS):
        for kind in range(CLASSES):
            excess += held[i, kind]
    while excess > 0:
        # The lowest rank goes, and the oldest among equals. Classes that tie give equal shares.
        least, at, tied = np.inf, -1, 0.0
        for i in range(AGE_BINS - 1, 0, -1):
            for kind in range(CLASSES):
                if held[i, kind] and ranks[kind, i] < least:
                    least, at, tied = ranks[kind, i], i, held[i, kind]
                elif i == at and ranks[kind, i] == least:
                    tied += held[i, kind]
        if at < 0:
            return
        for kind in range(CLASSES):
            if held[at, kind] and ranks[kind, at] == least:
                _take(state, shadow, kind, at, held[at, kind] * excess / tied)
                held[at, kind] = 0
        excess -= tied


@compiled
def _take(state: np.record, shadow: int, kind: int, at: int, count: float) -> None:
    """Drop up to so many blocks from one bin of ages, the oldest first."""
    for age in range(_EDGES[at + 1] - 1, _EDGES[at] - 1, -1):
        place = (state.epoch - age) % HORIZON
        there = max(state.cohorts[kind, place], 0) * state.kept[kind, place, shadow]
        if there > count:
            state.kept[kind, place, shadow] *= 1 - count / there
            return
        state.kept[kind, place, shadow], count = 0, count - there
