"""Parts of a block, in the model's coordinates."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


def bits(members: Iterable[int]) -> int:
    """A set of small numbers, as the bits of an int."""
    return sum(1 << member for member in set(members))


def span(start: int, stop: int) -> int:
    return (1 << stop) - (1 << start)


def members(bitset: int) -> np.ndarray:
    """The numbers in a set, ascending."""
    packed = np.frombuffer(bitset.to_bytes((bitset.bit_length() + 7) // 8, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))


def positions(subset: int, bitset: int) -> np.ndarray:
    """Where each member of `subset` stands among the members of `bitset`."""
    return np.searchsorted(members(bitset), members(subset))


class Region(NamedTuple):
    """Global layers x global KV heads x tokens of the block. Each is a bit set."""

    layers: int
    heads: int
    tokens: int

    @property
    def empty(self) -> bool:
        return not all(self)

    @property
    def cells(self) -> int:
        return self.layers.bit_count() * self.heads.bit_count() * self.tokens.bit_count()

    def __and__(self, other: "Region") -> "Region":
        return Region(
            self.layers & other.layers, self.heads & other.heads, self.tokens & other.tokens
        )

    def overlaps(self, other: "Region") -> bool:
        return bool(
            self.heads & other.heads and self.layers & other.layers and self.tokens & other.tokens
        )

    def first_tokens(self, count: int) -> "Region":
        return Region(self.layers, self.heads, self.tokens & span(0, count))

    def minus(self, other: "Region") -> list["Region"]:
        """What `other` leaves of this region, as regions that do not overlap."""
        both = self & other
        if both.empty:
            return [self]
        rest = (
            Region(self.layers & ~both.layers, self.heads, self.tokens),
            Region(both.layers, self.heads & ~both.heads, self.tokens),
            Region(both.layers, both.heads, self.tokens & ~both.tokens),
        )
        return [region for region in rest if not region.empty]
