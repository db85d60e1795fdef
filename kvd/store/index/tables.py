"""The index, as flat arrays that compiled code works on.

Python objects for a million blocks would take too much memory, pause the event loop when they are
collected or rehashed, and have to be rebuilt one by one after a restart. Row 0 of each table means
"none".
"""

from typing import NamedTuple

import numpy as np

from kvd.system.native import compiled, i64

# Slots are whole granules, so rounding stays under 12.5% from 16 KiB on.
GRANULE = 2048
MAX_CAPACITY = (2**32 - 2**21) * GRANULE
MAX_IDS = 1 << 16  # of spaces, and of frames
ACCOUNTS = 128  # the operator's, the tenants', and those of tenants that have left

# NAME, EXTENT and MARKS lie in the pool's file: changing them changes its format.
NAME = np.dtype(
    [
        ("key", "<u8", 4),
        ("key_size", "<u2"),
        ("depth", "<u2"),  # this and `used`: see recency.py
        ("space", "<u2"),  # 0: no block
        ("used", "<u2"),
    ]
)
EXTENT = np.dtype(  # a slot or a hole
    [
        ("filled", "<u8"),  # a bit for each layer of the frame that is committed
        ("block", "<u4"),  # in a hole: the previous hole of its bin
        ("start", "<u4"),  # in granules
        ("frame", "<u2"),  # 0: a hole
        ("length", "<u2"),  # the block's tokens
        ("checksum", "<u4"),  # see checksums.py
        # The rest is rebuilt at start.
        ("before", "<u4"),
        ("after", "<u4"),
        ("next", "<u4"),  # the block's next piece, the bin's next hole, or the next unused row
    ]
)
MARKS = np.dtype([("blocks", "<u8"), ("extents", "<u8")])  # rows below these have been used

BLOCK = np.dtype(
    [
        ("chain", "u4"),  # the next block of its hash bucket, or the next unused row
        ("first", "u4"),  # its first piece
        ("pins", "u4"),
        ("writers", "u4"),
        ("leases", "u4"),
        ("size", "u4"),  # granules in its slots, committed or not
        ("promised", "u4"),  # the most granules that a pending lease expects it to have
        ("promises", "u4"),  # the leases that expect just that
        ("retained", "u1"),  # 1 if it goes only when no other block can
        ("placing", "u1"),  # the pins of those that have taken no address, so that it may slide
        ("account", "u2"),
    ]
)
STATE = np.dtype(
    [
        (name, "i8")
        for name in (
            "capacity",  # this and the next four in granules
            "free",
            "stored",
            "reserved",
            "lease_limit",  # each account has its `part` of it
            "accounts",  # those in use
            "recalls",  # writes that wait for room which others have borrowed
            "address",  # of the slots
            "slid",  # granules that this call has moved
            "names",  # blocks in the hash table
            "buckets",
            "salt",  # of the hash that chooses a bucket
            "block_limit",  # rows that have memory behind them
            "extent_limit",
            "unused_block",
            "unused_extent",
            "evictions",
            "evicting_for",  # the slot size for which blocks are evicted, over several calls
            "free_target",  # and the free granules at which the policy's victims have done enough
            "listeners",  # with none, no event is recorded
            "events",  # recorded so far
            "zone_size",  # in granules. A zone is the part of the pool that is on one NUMA node.
        )
    ]
    + [("frame_slots", "i8", MAX_IDS)]  # for each frame, the slots that have it
    + [("layer_parts", "f8", MAX_IDS)]  # for each frame, the part of a block that one layer is
    + [("account_of", "u1", MAX_IDS)]  # for each space
)
ACCOUNT = np.dtype(  # a tenant's books
    [
        (name, "i8")
        for name in (
            "share",  # this and the next seven in granules
            "used",  # stored, reserved or in quarantine
            "pinned",  # in quarantine too
            "quarantined",
            "leased",
            "retained",
            "retention_limit",  # above this, retained blocks are not spared
            "allocated",  # the clock of eviction: `capacity` for each turnover of its blocks
            "names",  # its rows
            "empty",  # those without a slot
            "evictions",
        )
    ]
    + [("part", "f8")]  # `share`, as a fraction of the capacity
)
USAGE = np.dtype([("blocks", "i8"), ("granules", "i8")])
BINS = 256
EVENT = np.dtype([("key", "u8", 5), ("space", "i8"), ("row", "u4"), ("kind", "u4")])
RING_EVENTS = 1 << 17  # 7 MiB


class Tables(NamedTuple):
    """Every array of the index, as one argument for compiled code. Each slows every call."""

    marks: np.ndarray  # MARKS [1]
    names: np.ndarray  # NAME [block]
    extents: np.ndarray  # EXTENT [extent]
    state: np.ndarray  # STATE [1]
    accounts: np.ndarray  # ACCOUNT [ACCOUNTS]
    blocks: np.ndarray  # BLOCK [block]
    buckets: np.ndarray  # uint32: the first block of each hash bucket
    bins: np.ndarray  # uint32 [zone, size class]: the first of the holes that start in the zone
    straddlers: np.ndarray  # uint32 [zone]: the hole that reaches into it from below
    usage: np.ndarray  # USAGE [space]: what is stored
    events: np.ndarray  # EVENT: a ring


def granules(size: int) -> int:
    """How many granules a slot of `size` bytes takes."""
    return -(-size // GRANULE)


def new_tables(marks: np.ndarray, names: np.ndarray, extents: np.ndarray, zones: int) -> Tables:
    """Empty tables, around those in the pool. Zeroed memory costs nothing until it is touched."""
    return Tables(
        marks,
        names,
        extents,
        np.zeros(1, STATE),
        np.zeros(ACCOUNTS, ACCOUNT),
        np.zeros(len(names), BLOCK),
        np.zeros(len(names) + 1, np.uint32),
        np.zeros((zones, BINS), np.uint32),
        np.zeros(zones, np.uint32),
        np.zeros(MAX_IDS, USAGE),
        np.zeros(RING_EVENTS, EVENT),
    )


@compiled
def size_of(t: Tables, extent: int) -> int:
    """An extent's granules. Extents form a ring in address order, through row 0."""
    after = t.extents[extent].after
    end = i64(t.extents[after].start) if after else t.state[0].capacity
    return end - i64(t.extents[extent].start)
