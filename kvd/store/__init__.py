"""The pool and its index. Other packages use the names here, and no module behind them.

The store does no I/O but to the pool's memory, and only the event loop calls it.
"""

from kvd.store.events import Batch, EventKind, EventsLost, Listener
from kvd.store.eviction import Use
from kvd.store.holds import Hold
from kvd.store.index.index import Run
from kvd.store.index.keys import earlier_places, first_occurrences, pack_keys, pack_keys_at
from kvd.store.index.prefix import kept, resumable
from kvd.store.index.retained import RetainedKeys
from kvd.store.index.tables import GRANULE, MAX_CAPACITY
from kvd.store.layer_writes import LayerWrite
from kvd.store.leases import DEFAULT_TTL, Lease, Leases
from kvd.store.pool import LEAST_INDEX_BYTES, Pool
from kvd.store.pool_header import PoolHeader
from kvd.store.ranking import Ranking
from kvd.store.shape_text import shape_from_text, shape_to_text
from kvd.store.shares import Shares
from kvd.store.shrinking import shrink
from kvd.store.store import Store
from kvd.store.writes import Slots, Write, Writers

__all__ = [
    "DEFAULT_TTL",
    "GRANULE",
    "LEAST_INDEX_BYTES",
    "MAX_CAPACITY",
    "Batch",
    "EventKind",
    "EventsLost",
    "Hold",
    "LayerWrite",
    "Lease",
    "Leases",
    "Listener",
    "Pool",
    "PoolHeader",
    "Ranking",
    "RetainedKeys",
    "Run",
    "Shares",
    "Slots",
    "Store",
    "Use",
    "Write",
    "Writers",
    "earlier_places",
    "first_occurrences",
    "kept",
    "pack_keys",
    "pack_keys_at",
    "resumable",
    "shape_from_text",
    "shape_to_text",
    "shrink",
]
