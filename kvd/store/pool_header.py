"""The first bytes of a pool's file: its format, its size, and where its parts lie."""

import mmap

import numpy as np

from kvd.store.index.tables import MARKS
from kvd.store.pool_layout import RECORDS_AT, RECORDS_END, Parts, recorded_parts, usual_parts

HEADER = np.dtype(
    [
        ("magic", "S8"),
        ("format", "<u8"),
        ("capacity", "<u8"),
        ("boot_id", "S40"),
        ("catalog", "<u8"),  # which copy is current
        ("marks", MARKS),
    ]
)


class PoolHeader:
    """A header, read from the first `SIZE` bytes of a file. Missing bytes count as zeros."""

    MAGIC = b"kvd pool"
    FORMAT = 2  # raise this with any change to what lies in the file, and add a migration
    LEAST_SIZE, SIZE = HEADER.itemsize, RECORDS_END  # without the records of the parts, and with

    def __init__(self, data: bytes) -> None:
        self.data = data.ljust(self.SIZE, b"\0")
        fields = np.frombuffer(self.data, HEADER, 1)[0]
        self.magic, self.boot_id = bytes(fields["magic"]), bytes(fields["boot_id"])
        self.format, self.capacity = int(fields["format"]), int(fields["capacity"])

    @classmethod
    def new(cls, capacity: int, boot_id: bytes) -> "PoolHeader":
        """The header of an empty pool."""
        fields = np.array((cls.MAGIC, cls.FORMAT, capacity, boot_id, 0, (0, 0)), HEADER)
        return cls(fields.tobytes().ljust(RECORDS_AT, b"\0") + usual_parts(capacity).record())

    @staticmethod
    def usual_parts(capacity: int) -> Parts:
        """Where the parts of a new pool lie."""
        return usual_parts(capacity)

    def parts(self, capacity: int) -> Parts | None:
        """Where the parts of a pool of this size lie, or None if the header does not say."""
        return usual_parts(capacity) if self.format == 1 else recorded_parts(self.data, capacity)

    @classmethod
    def upgrade(cls, page: mmap.mmap, parts: Parts) -> None:
        """Turn a mapped header of format 1 into one of format 2. The format changes last."""
        page[RECORDS_AT:RECORDS_END] = parts.record().ljust(RECORDS_END - RECORDS_AT, b"\0")
        page[len(cls.MAGIC)] = cls.FORMAT
