"""The first bytes of a pool's file: its format, its size, and where its parts lie."""

import mmap

import numpy as np

from kvd.store.index.tables import EXTENT, MARKS, NAME
from kvd.store.pool_layout import RECORDS_AT, RECORDS_END, Parts, recorded_parts, usual_parts

MOVE = np.dtype([(name, "<u4") for name in ("extent", "to", "size", "done", "checksum")])
HEADER = np.dtype(
    [
        ("magic", "S8"),
        ("format", "<u8"),
        ("capacity", "<u8"),
        ("boot_id", "S40"),
        ("catalog", "<u8"),  # which copy is current
        ("marks", MARKS),
        # Format 1 ends here, and has zeros for the rest.
        ("placed", "<u8"),  # the capacity, once all slots have memory on their NUMA nodes
        ("clock", "<u4"),  # see index/recency.py
        ("move", MOVE),  # see index/moves.py
    ]
)


class PoolHeader:
    """A header, read from the first `SIZE` bytes of a file. Missing bytes count as zeros."""

    MAGIC = b"kvd pool"
    FORMAT = 2  # raise this with any change to what lies in the file, and add a migration
    LEAST_SIZE, SIZE = 88, RECORDS_END  # in format 1, and now

    def __init__(self, data: bytes) -> None:
        self.data = data.ljust(self.SIZE, b"\0")
        fields = np.frombuffer(self.data, HEADER, 1)[0]
        self.magic, self.boot_id = bytes(fields["magic"]), bytes(fields["boot_id"])
        self.format, self.capacity = int(fields["format"]), int(fields["capacity"])
        self.is_placed = self.capacity == fields["placed"]
        self.used_rows: tuple[int, int] = fields["marks"].item()

    @classmethod
    def new(cls, capacity: int, boot_id: bytes) -> "PoolHeader":
        """The header of an empty pool."""
        fields = np.zeros(1, HEADER)
        fields[["magic", "format", "capacity", "boot_id"]] = (
            cls.MAGIC,
            cls.FORMAT,
            capacity,
            boot_id,
        )
        return cls(fields.tobytes().ljust(RECORDS_AT, b"\0") + usual_parts(capacity).record())

    @staticmethod
    def usual_parts(capacity: int) -> Parts:
        """Where the parts of a new pool lie."""
        return usual_parts(capacity)

    def parts(self) -> Parts | None:
        """Where the pool's parts lie, or None if the header does not say."""
        if self.format == 1:
            return usual_parts(self.capacity)
        return recorded_parts(self.data, self.capacity)

    def table_copies(self, old: Parts, new: Parts) -> list[tuple[int, int, int]]:
        """The source, the target and the bytes of each table that must move for new parts."""
        names, extents = (min(rows, old.rows) for rows in self.used_rows)
        copies = [
            (old.names, new.names, names * NAME.itemsize),
            (old.extents, new.extents, extents * EXTENT.itemsize),
        ]
        return [(source, target, size) for source, target, size in copies if source != target]

    @staticmethod
    def switch(page: mmap.mmap, old: Parts, new: Parts) -> None:
        """Give a mapped header other parts. One aligned store of the capacity commits that."""
        size = len(record := new.record())
        first, second = RECORDS_AT, RECORDS_AT + size
        used, spare = (first, second) if page[first:second] == old.record() else (second, first)
        page[spare : spare + size] = record
        fields = np.frombuffer(page, HEADER, 1)
        fields["placed"] = 0
        fields["capacity"] = new.capacity
        page[used : used + size] = bytes(size)  # so that no damage brings it back

    @classmethod
    def upgrade(cls, page: mmap.mmap, parts: Parts) -> None:
        """Turn a mapped header of format 1 into one of format 2. The format changes last."""
        page[RECORDS_AT:RECORDS_END] = parts.record().ljust(RECORDS_END - RECORDS_AT, b"\0")
        page[len(cls.MAGIC)] = cls.FORMAT
