"""How a stored region lies in its slot, and what the pieces of a block add up to."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from kvd.geometry.model import Space
from kvd.geometry.region import Region, bits, members, positions
from kvd.geometry.shard import Packing, Want, joined

# A piece records its written layers in one 64-bit word, so that a commit is one atomic store.
PIECE_LAYERS = 64
# The orders that every release knows, in a layout's letters. They do not cut tokens into pages.
PLAIN_ORDERS = {"HND": "LHKBND", "NHD": "LKBNHD"}


class Frame(NamedTuple):
    """A slot's layout, which is dense.

    `order` is a plain one, or the axes of a paged slot from the outermost on, such as "LBHNKD":
    layer, page, head, token of the page, plane and dim. Only a paged slot has `page_tokens`.
    """

    space: Space
    region: Region
    order: str
    packing: Packing | None = None
    page_tokens: int = 0

    @property
    def size(self) -> int:
        return self.space.bytes_of(self.region)

    @property
    def has_valid_order(self) -> bool:
        if self.order in PLAIN_ORDERS:
            return not self.page_tokens
        whole_pages = self.page_tokens > 0 and not self.region.tokens.bit_count() % self.page_tokens
        return whole_pages and sorted(self.order) == sorted("LBHKND")

    def narrowed(self, region: Region) -> "Frame":
        """The frame for a part of this one. Tokens that make no whole pages make one page."""
        tokens, page_tokens = region.tokens.bit_count(), self.page_tokens
        if page_tokens and tokens % page_tokens:
            page_tokens = tokens
        return self._replace(region=region, page_tokens=page_tokens)

    def plain(self) -> "Frame":
        """The most similar frame with a plain order."""
        if not self.page_tokens:
            return self
        order = "HND" if self.order.index("H") < self.order.index("N") else "NHD"
        return self._replace(order=order, page_tokens=0)


class Piece(NamedTuple):
    """What one slot holds: some layers of its frame, for a block of `length` tokens."""

    frame: Frame
    layers: int
    length: int

    @property
    def region(self) -> Region:
        return cut(self.frame.space, self.frame.region._replace(layers=self.layers), self.length)


# The pieces of one block. Most blocks look alike, so what follows from a shape is cached.
Shape = tuple[Piece, ...]


def cut(space: Space, region: Region, length: int) -> Region:
    """What a block of `length` tokens has of a region."""
    return region if space.group.state else region.first_tokens(length)


@lru_cache(1024)
def frames_of(
    space: Space, region: Region, order: str, packing: Packing | None, page_tokens: int = 0
) -> tuple[Frame, ...]:
    """The frames that hold a region: one, unless it has too many layers."""
    layers = members(region.layers).tolist()
    bands = (bits(layers[i : i + PIECE_LAYERS]) for i in range(0, len(layers), PIECE_LAYERS))
    return tuple(
        Frame(space, region._replace(layers=band), order, packing, page_tokens) for band in bands
    )


@lru_cache(4096)
def layers_to_word(frame_layers: int, layers: int) -> int:
    return bits(positions(layers, frame_layers).tolist())


@lru_cache(4096)
def word_to_layers(frame_layers: int, word: int) -> int:
    return bits(n for i, n in enumerate(members(frame_layers).tolist()) if word >> i & 1)


class Cover(NamedTuple):
    """A region split into (piece's index, part) and what no piece has. Nothing overlaps."""

    parts: tuple[tuple[int, Region], ...]
    missing: tuple[Region, ...]


@lru_cache(4096)
def cover(space: Space, shape: Shape, want: Want, length: int) -> Cover:
    """Which piece gives which part of the first `length` tokens of a region.

    Two deployments round differently, so each cell comes from exactly one piece.
    """
    region = cut(space, want.region, length)
    covers = [_split(region, pieces) for pieces in _usable(space, shape, want.packing, length)]
    return min(covers, key=lambda found: sum(part.cells for part in found.missing))


def length_of(shape: Shape) -> int:
    """How many tokens the block has. Writers that disagree are held to the longest."""
    return max((piece.length for piece in shape), default=0)


@lru_cache(4096)
def is_whole(space: Space, shape: Shape, wants: tuple[Want, ...]) -> bool:
    length = length_of(shape)
    if not any(want.packing for want in wants):  # each packed one may take other pieces
        wants = joined(wants)
    return bool(length) and not any(cover(space, shape, want, length).missing for want in wants)


def _usable(
    space: Space, shape: Shape, packing: Packing | None, length: int
) -> Iterator[list[tuple[int, Piece]]]:
    """Sets of pieces that may serve together. Pages packed in different ways never mix."""
    by_packing: dict[Packing | None, list[tuple[int, Piece]]] = {}
    for index, piece in enumerate(shape):
        # A prefix of the tokens is a block's start, but an earlier state is not part of a later.
        fits = piece.length == length if space.group.state else piece.length >= length
        theirs = piece.frame.packing
        if fits and (packing is None or theirs is None or packing.admits(theirs)):
            by_packing.setdefault(theirs, []).append((index, piece))
    yield from by_packing.values() or [[]]


def _split(region: Region, pieces: Sequence[tuple[int, Piece]]) -> Cover:
    parts = []
    missing = [] if region.empty else [region]
    # The largest overlap first, for the fewest and longest copies.
    for index, piece in sorted(pieces, key=lambda pair: -(pair[1].region & region).cells):
        held = piece.region
        parts += [(index, rest & held) for rest in missing if not (rest & held).empty]
        missing = [left for rest in missing for left in rest.minus(held)]
    return Cover(tuple(parts), tuple(missing))
