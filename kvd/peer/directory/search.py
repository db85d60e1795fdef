"""Finds the nodes that can give the longest prefix, in at most two round trips."""

from collections.abc import Mapping

import numpy as np

from kvd.geometry.model import Space
from kvd.peer.directory.choice import choose
from kvd.peer.directory.hints import Hints, read_hints
from kvd.peer.directory.script import WHOLE, names_of
from kvd.peer.directory.server import Server
from kvd.store import kept, resumable

_FEW = 64  # so many blocks are read at once, without probing first
_MOST = 8192  # of more blocks than this, an even sample is read

Masks = Mapping[Space, np.ndarray]  # a bool for each key of the chain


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
    dense = [s for s in complete if not (s.group.window or s.group.state)]
    for space in missing.keys() - dense:
        missing[space] = missing[space][missing[space] >= kept(space, start).start]
    if dense and sum(map(len, missing.values())) > _FEW:
        probes = {space: _probes(missing[space][~begun[space][missing[space]]]) for space in dense}
        for space, hints in (await _read(server, keys, probes, own_address)).items():
            stop = int(np.setdiff1d(probes[space], hints.places).min(initial=stop))
        if stop <= start:
            return []
        missing = {space: places[places < stop] for space, places in missing.items()}
    busy = sum(len(places) > _FEW for places in missing.values())
    share = max(_MOST // max(busy, 1), _FEW)
    asked = {space: _sample(places, share, space in dense) for space, places in missing.items()}
    found = await _read(server, keys, asked, own_address)

    present = {}
    for space, hints in found.items():
        present[space] = begun[space].copy()
        present[space][hints.places] = True
        if space in dense and len(asked[space]) < len(missing[space]):
            present[space][np.setdiff1d(missing[space], asked[space])] = True
    count = resumable(present, stop)
    if count <= start:
        return []
    needed, spare = [], []
    for space, hints in found.items():
        useful = hints.places < count
        # Parts of a block matter only as spares where some node has all of it.
        whole = np.isin(hints.places, hints.places[hints.parts == WHOLE])
        best = (hints.places >= kept(space, count).start) & (~whole | (hints.parts == WHOLE))
        needed.append(_only(hints, useful & best))
        spare.append(_only(hints, useful))
    return choose(needed, spare)


def _probes(places: np.ndarray) -> np.ndarray:
    """The first, second, fourth and so on, then some at even steps, and the last."""
    step = max(256, len(places) // 64)
    picks = np.append(2 ** np.arange(8) - 1, np.arange(step, len(places) + step, step))
    return places[np.unique(np.minimum(picks, len(places) - 1))] if len(places) else places


def _sample(places: np.ndarray, most: int, dense: bool) -> np.ndarray:
    """At most `most` places, evenly spaced; for a group with gaps the last, which it may hold."""
    if len(places) <= most or not dense:
        return places[-most:]
    return places[np.linspace(0, len(places) - 1, most).astype(np.int64)]


async def _read(
    server: Server, keys: np.ndarray, asked: Mapping[Space, np.ndarray], own_address: str
) -> dict[Space, Hints]:
    """The hints for each group's blocks, with their places in the chain."""
    names = np.concatenate([names_of(space, keys[places]) for space, places in asked.items()])
    hints = await read_hints(server, names, own_address)
    found, first = {}, 0
    for space, places in asked.items():
        own = _only(hints, (hints.places >= first) & (hints.places < first + len(places)))
        found[space] = own._replace(places=places[own.places - first])
        first += len(places)
    return found


def _only(hints: Hints, mask: np.ndarray) -> Hints:
    return Hints(hints.places[mask], hints.holders[mask], hints.parts[mask], hints.addresses)
