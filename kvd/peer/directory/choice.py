"""Picks a few nodes that hold a prefix between them."""

from collections.abc import Mapping

import numpy as np

from kvd.geometry.model import Space
from kvd.peer.directory.hints import Hints
from kvd.peer.directory.script import WHOLE
from kvd.store import kept, resumable

_MOST_SOURCES = 16
_SPARES = 2  # asked as well, in case a hint is stale
_TRIES = 4  # to find a prefix that so few nodes can give
_random = np.random.default_rng()

Masks = Mapping[Space, np.ndarray]  # a bool for each key of the chain
Found = Mapping[Space, Hints]  # with places in the chain, and one list of addresses


def has_gaps(space: Space) -> bool:
    """Whether the group needs only its last blocks, so that a prefix may lack the others."""
    return bool(space.group.window or space.group.state)


def choose(found: Found, given: Masks, begun: Masks, start: int, stop: int) -> list[str]:
    """The nodes to ask for the longest prefix of more than `start` blocks, and at most `stop`.

    The `given` blocks need no hint, and this node has some of the `begun` ones.
    """
    hoped, likely, sure = _presence(found, given, begun)
    gaps = [space for space in found if has_gaps(space)]
    count = resumable(hoped, stop)
    chosen: list[int] = []
    for _ in range(_TRIES):
        if count <= start:
            return []
        chosen = []
        reach = _cover(_needed(found, count), chosen, 1, _MOST_SOURCES)
        # Without gaps, a prefix that is cut short is still a hit.
        if reach is None or not gaps:
            break
        count = resumable(hoped, reach)
    if gaps:
        # A window or state that is not all there gives nothing, so earlier ones stand by.
        before = resumable(hoped, min(kept(space, count).start for space in gaps))
        for other in resumable(likely, count), resumable(sure, count), before:
            if start < other < count:
                _cover(_needed(found, other), chosen, 1, _MOST_SOURCES)
    if chosen:
        spare = {
            space: hints.only((hints.places >= kept(space, count).start) & (hints.places < count))
            for space, hints in found.items()
        }
        _cover(spare, chosen, 2, min(len(chosen) + _SPARES, _MOST_SOURCES))
    addresses = next(iter(found.values())).addresses
    return [addresses[holder] for holder in chosen]


def _presence(found: Found, given: Masks, begun: Masks) -> tuple[Masks, Masks, Masks]:
    """The blocks that may be whole among the nodes, those that likely are, and those that are.

    A hint does not say which regions a part has. So a block in parts is taken as likely whole if
    no other block of its group has more of them.
    """
    hoped, likely, sure = {}, {}, {}
    for space, hints in found.items():
        sure[space] = given[space].copy()
        sure[space][hints.places[hints.parts == WHOLE]] = True
        distinct = np.unique(hints.places << 16 | hints.parts) >> 16
        parts = (np.bincount(distinct, minlength=len(sure[space])) + begun[space]) * ~sure[space]
        hoped[space] = sure[space] | (parts > 0)
        likely[space] = sure[space] | (parts == parts.max(initial=1))
    return hoped, likely, sure


def _needed(found: Found, count: int) -> Found:
    """The hints of the blocks that it takes to resume at `count`."""
    needed = {}
    for space, hints in found.items():
        useful = (hints.places >= kept(space, count).start) & (hints.places < count)
        # Parts of a block matter only as spares where some node has all of it.
        whole = np.isin(hints.places, hints.places[hints.parts == WHOLE])
        needed[space] = hints.only(useful & (~whole | (hints.parts == WHOLE)))
    return needed


def _cover(found: Found, chosen: list[int], times: int, most: int) -> int | None:
    """Add holders to `chosen` until each part is held so many times, or no more may be added.

    Returns the place of the first block that is left short, if one is.

    Windows and states come first, and then the earliest block, since the rest is of no use without
    them. Of its holders, the one with most of the rest wins, and chance breaks ties, so that
    readers spread.
    """
    holders = np.concatenate([hints.holders for hints in found.values()])
    places = np.concatenate([hints.places for hints in found.values()])
    labels = [
        (not has_gaps(space)) << 60 | hints.places << 32 | group << 16 | hints.parts
        for group, (space, hints) in enumerate(found.items())
    ]
    parts, items = np.unique(np.concatenate(labels), return_inverse=True)
    while True:
        taken = np.isin(holders, chosen)
        held = np.bincount(items[taken], minlength=len(parts))
        open_ = ~taken & (held[items] < times)
        if not open_.any():
            return None
        if len(chosen) >= most:
            return int(places[open_].min())
        candidates = _random.permutation(holders[open_ & (items == items[open_].min())])
        chosen.append(int(candidates[np.bincount(holders[open_])[candidates].argmax()]))
