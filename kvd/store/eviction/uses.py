"""Tells a new use of a block from one more touch by the same request.

A request looks up, leases, and then gets and puts, once for each rank and layer. A step back in
that order begins a new use.
"""

from enum import IntEnum

import numpy as np

from kvd.store.eviction.classes import EPOCHS_PER_POOL
from kvd.store.eviction.policy import age_of
from kvd.system.native import compiled, i64


class Use(IntEnum):
    """What a request did with a chain of blocks."""

    LOOKUP = 0
    LEASE = 1
    PULL = 2
    PUT = 3
    GET = 4
    HANDOFF = 5


_LOOKUP, _LEASE, _PULL, _PUT, _GET, _HANDOFF = map(int, Use)  # for compiled code

# How far a block's use has come. UNFINISHED lacks some ranks or layers. OFFERED is written and
# leased, but not read yet.
ADMITTED, UNFINISHED, WRITTEN, OFFERED, _LOOKED_UP, _LEASED, _MOVED = range(7)

_LONG = EPOCHS_PER_POOL // 4  # after this, a touch is taken for another request's
_VERY_LONG = 2 * EPOCHS_PER_POOL  # longer than any put, and short of `began`'s wrapping round


@compiled
def is_question(kind: int) -> bool:
    """Whether the request names its chain from the first block on, and moves nothing."""
    return kind <= _PULL


@compiled
def is_put(kind: int) -> bool:
    return kind == _PUT


@compiled
def is_awaited(state: np.record, row: np.record, kind: int) -> bool:
    """Whether this touch brings more of an unfinished block, in time."""
    return kind == _PUT and row.step == UNFINISHED and age_of(state, row) <= state.patience


@compiled
def step(state: np.record, row: np.record, kind: int, leases: int) -> bool:
    """Note a touch of a block that has so many leases. Returns whether it begins a new use."""
    before, asks = i64(row.step), is_question(kind)
    late = age_of(state, row) >= _VERY_LONG or (state.epoch - i64(row.began)) & 0xFF >= _LONG
    after = _LOOKED_UP if kind == _LOOKUP else _LEASED if asks else _MOVED
    if before <= OFFERED:
        # The first read, if it comes soon or under the writer's lease, is a hand-off.
        new = before != ADMITTED and late and kind != _HANDOFF and leases <= (kind == _LEASE)
        new = new and not is_awaited(state, row, kind)
        if not new and kind in (_PUT, _HANDOFF):
            after = max(before, WRITTEN)
        elif not new and after == _LEASED and before != OFFERED:
            after = OFFERED
    elif after == before:
        new = late or (asks and state.admitted > row.touched)
    else:
        new = after < before
    if new or after != before:
        row.step, row.began = after, state.epoch & 0xFF
    return new
