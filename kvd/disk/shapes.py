"""The small numbers by which the disk's index names shapes."""

import zlib
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kvd.disk.drive import checksum
from kvd.disk.format import stripes_of
from kvd.geometry.piece import Shape, is_whole
from kvd.geometry.shard import Want
from kvd.store import shape_to_text
from kvd.system import turns

NUMBERS = 1 << 16
_FEW = 64
_AT_ONCE = 128  # unused shapes that one `add` forgets, unless it needs more room
_ENTRY_BYTES = 4  # in a header, beside the text


class Entry(NamedTuple):
    shape: Shape
    digest: int
    deflated: bytes

    @property
    def tenant(self) -> str:
        return self.shape[0].frame.space.tenant


class Shapes:
    """As many shapes as fit in `room` bytes of a header. The arrays are by number; 0 is none.

    A number is good until the next `add`, or for as long as `blocks` counts one.
    """

    def __init__(self, room: int) -> None:
        self._room = self._free = room
        self._numbers: dict[Shape, int] = {}  # the least recently added first
        self._unused = list(range(NUMBERS - 1, 0, -1))
        self.entries: dict[int, Entry] = {}
        self._sweep_at = _FEW  # so that headers stay small while models come and go
        self.version = 0  # it changes with `entries`
        self.blocks, self.pages = np.zeros((2, NUMBERS), np.int64)
        self.whole = np.zeros(NUMBERS, np.bool_)
        self._accounts: dict[str, int] = {}  # a number above 0 for each tenant
        self._account_of = np.zeros(NUMBERS, np.int64)  # 0 for a number that is free
        self._end = 1  # all numbers that have been used are below it

    def add(self, shape: Shape) -> int:
        """A shape's number, or 0 if there is no room for it."""
        if number := self._numbers.pop(shape, 0):
            self._numbers[shape] = number
            return number
        entry, space = entry_of(shape), shape[0].frame.space
        if not self._fits(entry) or len(self.entries) >= self._sweep_at:
            self._forget_unused(entry)
        if not self._fits(entry):
            return 0
        self._numbers[shape] = number = self._unused.pop()
        self.entries[number], self._end = entry, max(self._end, number + 1)
        self._account_of[number] = self._accounts.setdefault(entry.tenant, len(self._accounts) + 1)
        self.pages[number] = stripes_of(shape).pages
        self.whole[number] = is_whole(space, shape, (Want(space.whole),))
        self._free -= _cost(entry)
        self.version += 1
        return number

    def totals(self, sizes: np.ndarray) -> dict[str, int]:
        """For each tenant, the sum over its blocks of their shapes' `sizes`."""
        end = self._end
        sums = np.bincount(self._account_of[:end], self.blocks[:end] * sizes[:end])
        return {name: int(sums[n]) for name, n in self._accounts.items() if n < len(sums)}

    def in_the_way_of(
        self, shape: Shape, part_of: Callable[[str], float]
    ) -> turns.Steps[list[int]]:
        """The oldest shapes, whose blocks must go for this one. Finding those is slow, so many.

        They are of tenants that have more than their `part_of` the room, or would with this one.
        """
        new, loads = entry_of(shape), Counter[str]()
        for step, entry in enumerate((new, *self.entries.values()), 1):
            loads[entry.tenant] += self._weight(entry)
            if not step % turns.STEP:
                yield
        found: list[int] = []
        if _cost(new) <= self._room:
            lacking = max(_cost(new), self._room // 8)
            kept = {tenant: self._room * part_of(tenant) for tenant in loads}
            kept[new.tenant] *= 7 / 8 if loads[new.tenant] > kept[new.tenant] else 1
            for step, number in enumerate(list(self._numbers.values()), 1):
                old = self.entries.get(number)
                if old and lacking > 0 and loads[old.tenant] > kept.get(old.tenant, 0):
                    found.append(number)
                    lacking -= _cost(old)
                    loads[old.tenant] -= self._weight(old)
                if not step % turns.STEP:
                    yield
        return found

    def _weight(self, entry: Entry) -> int:
        """What an entry takes of the room, or of the numbers if that is more."""
        return max(_cost(entry), self._room // (NUMBERS - 1) + 1)

    def _fits(self, entry: Entry) -> bool:
        return bool(self._unused) and _cost(entry) <= self._free

    def _forget_unused(self, new: Entry) -> None:
        unused = np.flatnonzero((self._account_of != 0) & (self.blocks == 0))
        for count, number in enumerate(map(int, unused)):
            if count >= _AT_ONCE and self._fits(new):
                self._sweep_at = 0  # the next `add` goes on
                return
            entry, self._account_of[number] = self.entries.pop(number), 0
            del self._numbers[entry.shape]
            self._unused.append(number)
            self._free += _cost(entry)
        self._sweep_at = 2 * len(self.entries) + _FEW


@lru_cache(1024)
def entry_of(shape: Shape) -> Entry:
    text = shape_to_text(shape).encode()
    return Entry(shape, checksum(text), zlib.compress(text))


def _cost(entry: Entry) -> int:
    return len(entry.deflated) + _ENTRY_BYTES
