"""What a drive's files hold. docs/disk-format.md describes it."""

import json
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kvd.disk.drive import ALIGN, checksum, checksums
from kvd.geometry.piece import Shape

VERSION = 1
FILES = "header0", "header1", "index", "data"
PAGE = ALIGN
STRIPE = 32 << 10
MAX_DISK_SIZE = PAGE << 32
MAX_RECORDS = 1 << 24
HEADER_FIELDS_BYTES = 16 << 10  # the rest of a header is for shapes

RECORD = np.dtype(
    [
        ("key", "<u8", 5),  # packed
        ("parent", "<u8", 5),  # empty if it has none
        ("shape", "<u8"),  # the checksum of its text
        ("page", "<u8"),
        ("written", "<u8"),  # Unix time, in milliseconds
        ("checksum", "<u8"),  # of the block, in 32 bits
        ("spare", "<u8"),
        ("seal", "<u8"),  # the checksum of all the above
    ]
)

_MAGIC = b"kvd-disk"
_PREFIX = struct.Struct("<8sQII")  # magic, the checksum of all that follows it, version, size
_SEALED_FROM = 16
_LENGTH = struct.Struct("<I")
_TABLE_FROM = 128 << 10  # from this size on, a block's table is worth a page of its own


class Sizes(NamedTuple):
    """How `disk_size` is shared out."""

    header: int  # bytes, of each copy
    records: int
    pages: int

    @property
    def of_files(self) -> tuple[int, ...]:
        return self.header, self.header, self.records * RECORD.itemsize, self.pages * PAGE


def sizes_for(disk_size: int) -> Sizes:
    header = min(max(disk_size // 512 // PAGE * PAGE, 2 * HEADER_FIELDS_BYTES), 32 << 20)
    # A file system counts its own map of a file's extents as part of the file.
    pages = (disk_size - 2 * header - (disk_size >> 14)) // PAGE - 1
    per_page = PAGE // RECORD.itemsize
    index = min(-(-pages // (per_page + 1)), MAX_RECORDS // per_page)
    return Sizes(header, index * per_page, pages - index)


class OtherVersion(Exception):
    """A header is sound, and of a format that this release does not know."""


class Header(NamedTuple):
    """What a drive knows beside its blocks."""

    id: str
    sequence: int  # the copy with the highest counts
    records: int  # all from this one on are empty
    known: Sequence[str]  # the ids of drives that have been in use together
    missed: Sequence[str]  # those of them that were away during a removal
    budget: Sequence[Any]  # of the write limit
    shapes: Sequence[bytes]  # each one's text, deflated

    def encode(self) -> bytes:
        fields = {name: value for name, value in self._asdict().items() if name != "shapes"}
        parts = [json.dumps(fields).encode(), *self.shapes]
        body = b"".join(_LENGTH.pack(len(part)) + part for part in parts)
        # Unlike `+`, `join` copies megabytes without the GIL.
        sealed = b"".join([_PREFIX.pack(_MAGIC, 0, VERSION, len(body))[_SEALED_FROM:], body])
        return b"".join([_MAGIC, checksum(sealed).to_bytes(8, "little"), sealed])

    @staticmethod
    def decode(data: bytes) -> "Header | None":
        """None if the bytes are damaged, or no header at all."""
        if len(data) < _PREFIX.size:
            return None
        magic, seal, version, size = _PREFIX.unpack_from(data)
        at, end, parts = _PREFIX.size, _PREFIX.size + size, []
        if magic != _MAGIC or checksum(data[_SEALED_FROM:end]) != seal:
            return None
        if version != VERSION:
            raise OtherVersion(version)
        while at < end:
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            parts.append(data[start:at])
        return Header(**json.loads(parts[0]), shapes=parts[1:])


def seals(records: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """The seal that each of these contiguous records should have, in its slot of the index."""
    addresses = records.ctypes.data + RECORD.itemsize * np.arange(len(records))
    return checksums(addresses, RECORD.itemsize - 8, slots)


class Stripes(NamedTuple):
    """How a block lies on a drive: its slots end to end, and then perhaps a table.

    Each slot is cut into stripes. The table has their checksums, so that one can be read alone.
    """

    pieces: np.ndarray  # [stripe]: its piece of the shape
    within: np.ndarray  # its offset in that piece's slot
    offsets: np.ndarray  # and in the block
    sizes: np.ndarray
    size: int  # of all stripes
    table: int  # bytes, or 0
    pages: int


@lru_cache(1024)
def stripes_of(shape: Shape) -> Stripes:
    slots = np.array([piece.frame.size for piece in shape])
    counts, size = -(-slots // STRIPE), int(slots.sum())
    pieces = np.repeat(np.arange(len(shape)), counts)
    within = (np.arange(len(pieces)) - (np.cumsum(counts) - counts)[pieces]) * STRIPE
    sizes, table = np.minimum(slots[pieces] - within, STRIPE), 8 * len(pieces)
    if len(pieces) == 1 or (size < _TABLE_FROM and table > -size % PAGE):
        table = 0
    offsets = np.cumsum(sizes) - sizes
    return Stripes(pieces, within, offsets, sizes, size, table, -(-(size + table) // PAGE))


def seeds_of(digest: int, keys: np.ndarray, stripes: Stripes) -> np.ndarray:
    """The seed of each [block, stripe]. It covers the key, and by the shape's digest the space."""
    keys = np.ascontiguousarray(keys)
    addresses = keys.ctypes.data + 40 * np.arange(len(keys))
    names = checksums(addresses, 40, np.array(digest, np.uint64))
    return names[:, None] + np.arange(len(stripes.sizes), dtype=np.uint64)


def folded(tables: np.ndarray) -> np.ndarray:
    """Each block's checksum, from those of its [block, stripe]."""
    return tables.sum(axis=1, dtype=np.uint64).astype(np.uint32)
