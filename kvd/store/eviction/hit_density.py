"""Learns a block's hit density: the hits that keeping it would bring, for the time that it stays.

For each class and age it counts how many blocks waited, and how many of them were asked for again.
Evicted blocks count too, so what is learnt does not depend on what was kept. It keeps two
sets of counts: one for traffic that stays as it is, and one that soon forgets.
"""

import numpy as np

from kvd.store.eviction import shadows
from kvd.store.eviction.policy import (
    AGE_BINS,
    AGE_EDGES,
    CAREFUL,
    CLASSES,
    EPOCHS_PER_POOL,
    GROWTHS,
    HORIZON,
    LEVELS,
    QUICK,
    RECENT,
    STEADY,
)
from kvd.system.native import compiled

_EDGES = np.array(AGE_EDGES)
_BIN_OF = np.repeat(np.arange(AGE_BINS), np.diff(AGE_EDGES))

# Until the traffic shows otherwise, blocks that were reused count for more, and all fade with age.
_LEVEL_ODDS = (1.0, 16.0, 32.0, 32.0, 32.0)
_FADING = 0.1 / (EPOCHS_PER_POOL + _EDGES[:-1])

_SMALL_POOL, _LARGE_POOL = 512, 4096  # blocks
_LONG, _SHORT = range(2)  # the two memories
_PROTECTED = 1e9


@compiled
def count_reuse(state: np.record, kind: int, age: int) -> None:
    if age < HORIZON - 1:
        state.reused[_LONG, kind, _BIN_OF[age]] += 1
        state.reused[_SHORT, kind, _BIN_OF[age]] += 1
    shadows.count_reuse(state, kind, age)


@compiled
def leave_cohort(state: np.record, kind: int, age: int) -> None:
    if age < HORIZON - 1:
        state.cohorts[kind, (state.epoch - age) % HORIZON] -= 1


@compiled
def end_epoch(state: np.record, blocks: int) -> None:
    # The long memory lasts 32 fills of the pool, or more if that would be too few blocks.
    fills = (max(32, 65536 // max(blocks, 1)), 3)
    for kind in range(CLASSES):
        for i in range(AGE_BINS):
            waiting = 0
            for age in range(_EDGES[i], _EDGES[i + 1]):
                waiting += state.cohorts[kind, (state.epoch - age) % HORIZON]
            for memory in (_LONG, _SHORT):
                decay = 1 - 1 / (EPOCHS_PER_POOL * fills[memory])
                state.waited[memory, kind, i] *= decay
                state.waited[memory, kind, i] += max(waiting, 0)
                state.reused[memory, kind, i] *= decay
        state.cohorts[kind, (state.epoch + 1) % HORIZON] = 0
    state.epoch += 1
    shadows.begin_epoch(state)


@compiled
def rank(state: np.record, blocks: int, epochs: int, written_behind: int) -> None:
    """Fill in `state.ranks`, for a pool of so many blocks, whose latest put took so many epochs."""
    ranks = state.ranks
    careful = blocks >= _LARGE_POOL or written_behind != 0 or state.epoch < state.careful_until
    _estimate(state, state.reused[_LONG], state.waited[_LONG], blocks, ranks[STEADY])
    _estimate(state, state.reused[_SHORT], state.waited[_SHORT], blocks, ranks[QUICK])
    for kind in range(CLASSES):
        for i in range(AGE_BINS):
            ranks[CAREFUL, kind, i] = ranks[STEADY, kind, i]
            ranks[RECENT, kind, i] = 1 / (1 + _EDGES[i])
            # New blocks wait for a reader, other ranks or the disk. The shadows see only what the
            # reader would miss, so only with neither of the others may a small pool do without.
            if _EDGES[i] <= epochs + written_behind:
                ranks[CAREFUL, kind, i] = _PROTECTED
                if careful:
                    ranks[STEADY, kind, i] = ranks[QUICK, kind, i] = _PROTECTED


@compiled
def _estimate(
    state: np.record, reused: np.ndarray, waited: np.ndarray, blocks: int, densities: np.ndarray
) -> None:
    prior = max(blocks / 64, 32.0)  # the reuses that it takes to outweigh an assumption
    scratch = state.scratch
    pooled, by_level, by_class = scratch[0], scratch[1], scratch[2]
    level_reused, level_waited = scratch[3], scratch[4]
    evidence = 0.0
    for i in range(AGE_BINS):
        hits, exposure = 0.0, 0.0
        for kind in range(CLASSES):
            hits += reused[kind, i]
            exposure += waited[kind, i] * _LEVEL_ODDS[kind // GROWTHS]
        # An age that few blocks have reached must not look better than the one before for that.
        assumed = _FADING[i] if i <= 1 else min(_FADING[i], pooled[i - 1])
        pooled[i] = (hits + prior) / (exposure + prior / assumed)
        evidence += hits if i else 0.0
    plain = evidence < (32 if blocks < _SMALL_POOL else 2) * prior
    protected = 3 * EPOCHS_PER_POOL // 8 if plain and blocks < _SMALL_POOL else 1
    for level in range(LEVELS):
        kinds = range(level * GROWTHS, (level + 1) * GROWTHS)
        for i in range(AGE_BINS):
            level_reused[i] = level_waited[i] = 0.0
            for kind in kinds:
                level_reused[i] += reused[kind, i]
                level_waited[i] += waited[kind, i]
            by_class[i] = pooled[i] * _LEVEL_ODDS[level]
        _refine(by_class, level_reused, level_waited, prior, by_level)
        for i in range(0 if level else AGE_BINS):
            # Blocks that were used once get no benefit of the doubt, so a scan flushes nothing.
            by_level[i] *= (level_reused[i] + prior / 256) / (level_reused[i] + prior / 4)
        for kind in kinds:
            if not plain:
                _refine(by_level, reused[kind], waited[kind], prior, by_class)
            density = densities[kind]
            _best_density(by_level if plain else by_class, density)
            for i in range(AGE_BINS):
                if _EDGES[i] < protected:
                    density[i] = _PROTECTED
                elif plain:
                    # With little to go on: the old go before the new, the unread before the read.
                    density[i] = min(density[i], density[i - 1])
                    if level:
                        density[i] = max(density[i], densities[kind - GROWTHS, i])


@compiled
def _refine(
    assumed: np.ndarray, reused: np.ndarray, waited: np.ndarray, prior: float, rates: np.ndarray
) -> None:
    """Rates of reuse by age: the assumed ones, first scaled and then bent to what was seen."""
    seen, foreseen = prior, prior
    for i in range(1, AGE_BINS):  # touches at age 0 are mostly one request's
        seen += reused[i]
        foreseen += waited[i] * assumed[i]
    weight = 16 * prior
    for i in range(AGE_BINS):
        rates[i] = (reused[i] + weight) / (waited[i] + weight / (assumed[i] * seen / foreseen))


@compiled
def _best_density(rates: np.ndarray, density: np.ndarray) -> None:
    """For each age, the hits per epoch of keeping a block until the age that gives the most."""
    for start in range(AGE_BINS):
        left, hits, stay, best = 1.0, 0.0, 0.0, 0.0
        for i in range(start, AGE_BINS):
            reused = left * -np.expm1(-rates[i] * (_EDGES[i + 1] - _EDGES[i]))
            hits, stay, left = hits + reused, stay + reused / rates[i], left - reused
            best = max(best, hits / stay)
        density[start] = best
