"""Picks a few nodes that hold a prefix between them."""

from collections.abc import Sequence

import numpy as np

from kvd.peer.directory.hints import Hints

_MOST_SOURCES = 16
_SPARES = 2  # asked as well, in case a hint is stale
_random = np.random.default_rng()


def choose(needed: Sequence[Hints], spare: Sequence[Hints]) -> list[str]:
    """Addresses that cover every part of every block in `needed`, then a few more from `spare`.

    Both have the hints of each group, and all share one list of addresses.
    """
    addresses = needed[0].addresses
    chosen: list[int] = []
    _cover(needed, chosen, 1, _MOST_SOURCES)
    if chosen:
        _cover(spare, chosen, 2, min(len(chosen) + _SPARES, _MOST_SOURCES))
    return [addresses[holder] for holder in chosen]


def _cover(groups: Sequence[Hints], chosen: list[int], times: int, most: int) -> None:
    """Add holders to `chosen` until each part is held so many times, or no more may be added.

    The earliest block comes first, since later ones are of no use without it. Of its holders, the
    one with most of the rest wins, and chance breaks ties, so that readers spread.
    """
    holders = np.concatenate([hints.holders for hints in groups])
    labels = [hints.places << 32 | group << 16 | hints.parts for group, hints in enumerate(groups)]
    parts, items = np.unique(np.concatenate(labels), return_inverse=True)
    while len(chosen) < most:
        taken = np.isin(holders, chosen)
        held = np.bincount(items[taken], minlength=len(parts))
        open_ = ~taken & (held[items] < times)
        if not open_.any():
            return
        candidates = _random.permutation(holders[open_ & (items == items[open_].min())])
        chosen.append(int(candidates[np.bincount(holders[open_])[candidates].argmax()]))
