"""Where the tables and the slots lie in the pool's file, and the header's record of that.

The header holds two records, and the one with the header's capacity counts. So one aligned
store of the capacity changes a pool's size and the places of all its parts.
"""

import itertools
import struct
import zlib
from typing import NamedTuple

from kvd.geometry.limits import MAX_KEYS
from kvd.store.index.tables import EXTENT, GRANULE, NAME
from kvd.system.mapping import HUGE_PAGE

CATALOGS_END = 4 * HUGE_PAGE

RECORDS_AT = 128
_RECORD = struct.Struct("<40sQ")  # the fields, and their CRC-32
RECORDS_END = RECORDS_AT + 2 * _RECORD.size
_FIELDS = struct.Struct("<5Q")


def whole_pages(size: int) -> int:
    return -(-size // HUGE_PAGE) * HUGE_PAGE


class Parts(NamedTuple):
    """The bytes of slots, the rows of each table, and three offsets in the file."""

    capacity: int
    rows: int
    names: int
    extents: int
    slots: int

    @property
    def end(self) -> int:
        return max(stop for _, stop in self._spans())

    def resized(self, capacity: int) -> "Parts":
        """The parts for another capacity. The slots stay, and so do the tables if they can.

        Else they go behind the slots, clear of the old tables, from which they are copied.
        """
        if (in_place := self._replace(capacity=capacity)).is_sound():
            return in_place
        rows = max(self.rows, usual_parts(capacity).rows)
        names, extents = (whole_pages(rows * row.itemsize) for row in (NAME, EXTENT))
        at = self.slots + whole_pages(capacity)
        for start, stop in sorted(self._spans()[:2]):
            if start < at + names + extents and at < stop:
                at = stop
        return Parts(capacity, rows, at, at + names, self.slots)

    def gaps(self, size: int) -> list[tuple[int, int]]:
        """The start and the stop of each stretch that no part has, in a file of this size."""
        spans = [(0, CATALOGS_END), *sorted(self._spans()), (size, size)]
        return [(end, start) for (_, end), (start, _) in itertools.pairwise(spans) if end < start]

    def record(self) -> bytes:
        fields = _FIELDS.pack(*self)
        return _RECORD.pack(fields, zlib.crc32(fields))

    def is_sound(self) -> bool:
        spans = [(0, CATALOGS_END), *sorted(self._spans())]
        return usual_parts(self.capacity).rows <= self.rows < 1 << 32 and all(
            end <= start and not start % HUGE_PAGE
            for (_, end), (start, _) in itertools.pairwise(spans)
        )

    def _spans(self) -> list[tuple[int, int]]:
        sizes = self.rows * NAME.itemsize, self.rows * EXTENT.itemsize, self.capacity
        return [(at, at + whole_pages(size)) for at, size in zip(self[2:], sizes, strict=True)]


def usual_parts(capacity: int) -> Parts:
    """The parts of a new pool, and of all in format 1. There are rows for the smallest slots."""
    rows = capacity // GRANULE + 2 * MAX_KEYS
    extents = CATALOGS_END + whole_pages(rows * NAME.itemsize)
    return Parts(
        capacity, rows, CATALOGS_END, extents, extents + whole_pages(rows * EXTENT.itemsize)
    )


def recorded_parts(header: bytes, capacity: int) -> Parts | None:
    """What a header of `RECORDS_END` bytes records for this capacity, unless that is damaged."""
    for fields, checksum in _RECORD.iter_unpack(header[RECORDS_AT:]):
        parts = Parts(*_FIELDS.unpack(fields))
        if checksum == zlib.crc32(fields) and parts.capacity == capacity and parts.is_sound():
            return parts
    return None
