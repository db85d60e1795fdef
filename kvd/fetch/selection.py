"""Which parts of which sources' pieces complete a block on this node."""

from functools import lru_cache
from typing import NamedTuple

from kvd.geometry.model import Space
from kvd.geometry.piece import Frame, Piece, Shape, cover, cut, length_of
from kvd.geometry.region import Region, span
from kvd.geometry.shard import Packing, Want


class Fetch(NamedTuple):
    """A new local piece, cut from one of a source's.

    It keeps that piece's order and is no wider, so it crosses the network in the longest runs. The
    permute and the joining of heads are left to `get`, which has to copy anyway.
    """

    source: int  # its position among the offers
    piece: Piece
    frame: Frame

    @property
    def size(self) -> int:
        """The bytes that travel for one block."""
        return travelling_bytes(self.frame, self.piece.length)


def travelling_bytes(frame: Frame, length: int) -> int:
    """What a block of `length` tokens fills of a frame. Packed pages count whole."""
    part = cut(frame.space, frame.region, length)
    page = frame.packing.page_tokens if frame.packing else 1
    tokens = -(-part.tokens.bit_count() // page) * page
    return frame.space.bytes_of(part._replace(tokens=span(0, tokens)))


@lru_cache(1024)
def fetches_for(
    space: Space, wants: tuple[Want, ...], local: Shape, offered: tuple[Shape, ...], near: int = 0
) -> tuple[Fetch, ...] | None:
    """What must travel for the block to be whole here, or None if the sources lack some of it.

    The first `near` sources give all that they can, however small their pieces.
    """
    remote = [(source, piece) for source, shape in enumerate(offered) for piece in shape]
    length = length_of((*local, *(piece for _, piece in remote)))
    if not length:
        return None
    fetches: list[Fetch] = []
    for want in wants:
        have = (*local, *(Piece(f.frame, f.frame.region.layers, length) for f in fetches))
        if not cover(space, have, want, length).missing:
            continue
        # Pages that are packed in different ways never mix, so one way must do for the whole want.
        packings = dict.fromkeys(piece.frame.packing for _, piece in remote)
        options = [_complete(space, want, length, have, remote, near, way) for way in packings]
        if not (possible := [option for option in options if option is not None]):
            return None
        fetches += min(possible, key=lambda option: sum(fetch.size for fetch in option))
    if not fetches and length_of(local) < length:
        # These ranks have no token of a short block. An empty piece tells its length.
        layers, heads, tokens = wants[0].region
        frame = Frame(space, Region(layers & -layers, heads & -heads, tokens), "HND")
        if cut(space, frame.region, length).empty:
            fetches.append(Fetch(0, Piece(frame, frame.region.layers, length), frame))
    return tuple(fetches)


def _complete(
    space: Space,
    want: Want,
    length: int,
    have: Shape,
    remote: list[tuple[int, Piece]],
    near: int,
    packing: Packing | None,
) -> list[Fetch] | None:
    """The fetches that complete a want from pieces of one packing, or None if those cannot."""
    have = tuple(piece for piece in have if piece.frame.packing == packing)
    remote = [(source, piece) for source, piece in remote if piece.frame.packing == packing]
    lacking, fetches = cover(space, have, want, length).missing, []
    for offers in ([o for o in remote if o[0] < near], [o for o in remote if o[0] >= near]):
        pieces = tuple(piece for _, piece in offers)
        covers = [cover(space, pieces, Want(region, want.packing), length) for region in lacking]
        lacking = tuple(region for found in covers for region in found.missing)
        for index, part in (pair for found in covers for pair in found.parts):
            source, piece = offers[index]
            tokens = piece.frame.region.tokens
            if not packing:
                # A short block gets a full block's frame, so that not every length needs its own.
                tokens = part.tokens | (tokens & want.region.tokens & ~span(0, length))
            frame = piece.frame.narrowed(part._replace(tokens=tokens))
            fetches.append(Fetch(source, piece, frame))
    return None if lacking else fetches
