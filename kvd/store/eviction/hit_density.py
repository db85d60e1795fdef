"""Learns a block's hit density: the hits that keeping it would bring, for the time that it stays.

For each class and age it counts how many blocks waited, and how many of them were asked for again.
Evicted blocks count too, so what is learnt does not depend on what was kept. It keeps two
sets of counts: one for traffic that stays as it is, and one that soon forgets.
"""

import numpy as np

from kvd.store.eviction import shadows
from kvd.store.eviction.classes import (
    CLASSES,
    EPOCHS_PER_POOL,
    LEVEL_STARTS,
    LEVELS,
    PAUSES,
    TRAITS,
    USES,
)
from kvd.store.eviction.policy import (
    AGE_BINS,
    AGE_EDGES,
    BIN_OF,
    FREQUENT,
    HORIZON,
    PACED,
    PROTECTED,
    QUICK,
    RECENT,
    STEADY,
)
from kvd.system.native import compiled, i64

_EDGES = np.array(AGE_EDGES)
_USES, _PAUSES = np.array(USES), np.array(PAUSES)

# Until the traffic shows otherwise, blocks that were reused count for more, and all fade with age.
_LEVEL_ODDS = (1.0, 16.0, 32.0, 32.0, 32.0)
_FADING = 0.1 / (EPOCHS_PER_POOL + _EDGES[:-1])

_SMALL_POOL = 512  # blocks
_LONG, _SHORT = range(2)  # the two memories


@compiled
def count_reuse(state: np.record, kind: int, age: int) -> None:
    if age < HORIZON - 1:
        state.reused[_LONG, kind, BIN_OF[age]] += 1
        state.reused[_SHORT, kind, BIN_OF[age]] += 1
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
def rank(state: np.record, blocks: int) -> None:
    """Fill in `state.ranks`, for a pool of so many blocks."""
    ranks = state.ranks
    for shadow, memory in ((PACED, _LONG), (STEADY, _LONG), (QUICK, _SHORT)):
        reused, waited = state.reused[memory], state.waited[memory]
        _estimate(state, reused, waited, blocks, shadow == PACED, ranks[shadow])
    for kind in range(CLASSES):
        for i in range(AGE_BINS):
            if ranks[PACED, kind, i] != PROTECTED:
                ranks[PACED, kind, i] /= max(_PAUSES[kind], _EDGES[i])
            ranks[RECENT, kind, i] = 1 / (1 + _EDGES[i])
            ranks[FREQUENT, kind, i] = _USES[kind] / (16 * HORIZON + _EDGES[i]) if i else PROTECTED


@compiled
def _estimate(
    state: np.record,
    reused: np.ndarray,
    waited: np.ndarray,
    blocks: int,
    by_pause: bool,
    densities: np.ndarray,
) -> None:
    """Unless `by_pause`, classes that differ only in their pause learn as one, and so sooner."""
    prior = max(blocks / 64, 32.0)  # the reuses that it takes to outweigh an assumption
    scratch = state.scratch
    pooled, by_level, by_class = scratch[0], scratch[1], scratch[2]
    hits_of, exposure_of = scratch[3], scratch[4]
    evidence = 0.0
    for i in range(AGE_BINS):
        hits, exposure = 0.0, 0.0
        for level in range(LEVELS):
            for kind in range(LEVEL_STARTS[level], LEVEL_STARTS[level + 1]):
                hits += reused[kind, i]
                exposure += waited[kind, i] * _LEVEL_ODDS[level]
        # An age that few blocks have reached must not look better than the one before for that.
        assumed = _FADING[i] if i <= 1 else min(_FADING[i], pooled[i - 1])
        pooled[i] = (hits + prior) / (exposure + prior / assumed)
        evidence += hits if i else 0.0
    plain = evidence < (32 if blocks < _SMALL_POOL else 2) * prior
    protected = 3 * EPOCHS_PER_POOL // 8 if plain and blocks < _SMALL_POOL else 1
    for level in range(LEVELS):
        start, stop = LEVEL_STARTS[level], LEVEL_STARTS[level + 1]
        _add_up(reused, waited, start, stop, i64(1), hits_of, exposure_of)
        for i in range(AGE_BINS):
            by_class[i] = pooled[i] * _LEVEL_ODDS[level]
        _refine(by_class, hits_of, exposure_of, prior, by_level)
        for i in range(0 if level else AGE_BINS):
            # Blocks that were used once get no benefit of the doubt, so a scan flushes nothing.
            by_level[i] *= (hits_of[i] + prior / 256) / (hits_of[i] + prior / 4)
        step = 2 if stop - start == TRAITS and not by_pause else stop - start
        for kind in range(start, stop):
            density = densities[kind]
            if kind >= start + step:
                for i in range(AGE_BINS):
                    density[i] = densities[kind - step, i]
                continue
            if not plain:
                _add_up(reused, waited, kind, stop, step, hits_of, exposure_of)
                _refine(by_level, hits_of, exposure_of, prior, by_class)
            _best_density(by_level if plain else by_class, scratch[5], scratch[6], density)
            for i in range(AGE_BINS):
                if _EDGES[i] < protected:
                    density[i] = PROTECTED
                elif plain:
                    # With little to go on: the old go before the new, the unread before the read.
                    density[i] = min(density[i], density[i - 1])
                    if level:
                        density[i] = max(density[i], densities[start - 1, i])


@compiled
def _add_up(
    reused: np.ndarray,
    waited: np.ndarray,
    start: int,
    stop: int,
    step: int,
    hits: np.ndarray,
    exposure: np.ndarray,
) -> None:
    """The counts of a range of classes, by age."""
    for i in range(AGE_BINS):
        hits[i] = exposure[i] = 0.0
        for kind in range(start, stop, step):
            hits[i] += reused[kind, i]
            exposure[i] += waited[kind, i]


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
def _best_density(
    rates: np.ndarray, odds: np.ndarray, stays: np.ndarray, density: np.ndarray
) -> None:
    """For each age, the hits per epoch of keeping a block until the age that gives the most.

    `odds` and `stays` are scratch.
    """
    for i in range(AGE_BINS):
        odds[i] = -np.expm1(-rates[i] * (_EDGES[i + 1] - _EDGES[i]))
        stays[i] = odds[i] / rates[i]
    for start in range(AGE_BINS):
        left, hits, stay, best = 1.0, 0.0, 0.0, 0.0
        for i in range(start, AGE_BINS):
            hits, stay, left = hits + left * odds[i], stay + left * stays[i], left * (1 - odds[i])
            best = max(best, hits / stay)
        density[start] = best
