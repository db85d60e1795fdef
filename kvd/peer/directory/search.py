"""Finds the nodes that can give the longest prefix, mostly in two round trips."""

from collections.abc import Mapping

import numpy as np

from kvd.geometry.model import Space
from kvd.peer.directory.choice import Masks, choose, has_gaps
from kvd.peer.directory.hints import Hints, read_hints
from kvd.peer.directory.script import names_of
from kvd.peer.directory.server import Server
from kvd.store import kept, resumable

_FEW = 64  # so many blocks are read at once, without probing first
_MOST = 8192  # of more blocks than this, an even sample is read
_READS = 4  # from the end backwards, in search of a window or a state


async def search(
    server: Server, keys: np.ndarray, complete: Masks, begun: Masks, own_address: str
) -> list[str]:
    """The addresses of the nodes to ask for a chain, best first.

    This node has all that it wants of the `complete` blocks, and some of the `begun` ones.
    The server's work follows the length of the hit, not of the prompt: a few probes find where
    the cluster's prefix has surely ended, and only the blocks before that are read.
    """
    start, stop = resumable(complete, len(keys)), len(keys)
    missing = {space: np.flatnonzero(~mask) for space, mask in complete.items()}
    # A window or state group has gaps, which say nothing about where the prefix ends.
    dense = [s for s in complete if not has_gaps(s)]
    for space in missing.keys() - dense:
        missing[space] = missing[space][missing[space] >= kept(space, start).start]
    if dense and sum(map(len, missing.values())) > _FEW:
        probes = {space: _probes(missing[space][~begun[space][missing[space]]]) for space in dense}
        for space, hints in (await _read(server, keys, probes, own_address)).items():
            stop = int(np.setdiff1d(probes[space], hints.places).min(initial=stop))
    for _ in range(_READS):
        if stop <= start:
            break
        missing = {space: places[places < stop] for space, places in missing.items()}
        asked, given, earlier = _sample(missing, complete, stop)
        found = await _read(server, keys, asked, own_address)
        if chosen := choose(found, given, begun, start, stop):
            return chosen
        stop = earlier
    return []


def _probes(places: np.ndarray) -> np.ndarray:
    """The first, second, fourth and so on, then some at even steps, and the last."""
    step = max(256, len(places) // 64)
    picks = np.append(2 ** np.arange(8) - 1, np.arange(step, len(places) + step, step))
    return places[np.unique(np.minimum(picks, len(places) - 1))] if len(places) else places


def _sample(
    missing: Mapping[Space, np.ndarray], complete: Masks, stop: int
) -> tuple[Mapping[Space, np.ndarray], Masks, int]:
    """The places to read, the blocks to take as there, and the longest prefix that is left out.

    Of too many blocks, a short window or a state has its last ones read. Any other group has an
    even sample read, which stands for the rest.
    """
    busy = sum(len(places) > _FEW for places in missing.values())
    most = max(_MOST // max(busy, 1), _FEW)
    asked, given, earlier = dict(missing), dict(complete), 0
    for space, places in missing.items():
        if len(places) <= most:
            continue
        needs = len(space.needed(stop))
        if needs <= most // 2:
            asked[space] = places[-most:]
            earlier = max(earlier, int(places[-most]) + needs - 1)
        else:
            asked[space] = places[np.linspace(0, len(places) - 1, most).astype(np.int64)]
            given[space] = complete[space].copy()
            given[space][places] = True
            given[space][asked[space]] = False
    return asked, given, earlier


async def _read(
    server: Server, keys: np.ndarray, asked: Mapping[Space, np.ndarray], own_address: str
) -> dict[Space, Hints]:
    """The hints for each group's blocks, with their places in the chain."""
    names = np.concatenate([names_of(space, keys[places]) for space, places in asked.items()])
    hints = await read_hints(server, names, own_address)
    found, first = {}, 0
    for space, places in asked.items():
        own = hints.only((hints.places >= first) & (hints.places < first + len(places)))
        found[space] = own._replace(places=places[own.places - first])
        first += len(places)
    return found
