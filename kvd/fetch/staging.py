"""Reads a local source's blocks for another node, through slots that never join the pool.

NIXL sends only from the pool. Staging a little at a time lets a reader take more than this node's
pool holds, and evicts next to nothing.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import numpy as np

from kvd.errors import PullFailed
from kvd.fetch.filling import fill, local_rounds, may_read_locally, round_bytes
from kvd.fetch.source import Copy, Query, Source
from kvd.fetch.subscription import Subscription
from kvd.fetch.tasks import stop_all
from kvd.geometry.piece import Frame, Piece
from kvd.store import Store, Write, Writers


class Staged(NamedTuple):
    """Filled slots. Whoever may read them past their time must put the `write` in quarantine."""

    addresses: np.ndarray
    write: Write


class Staging:
    """Lends slots to the readers of one local source. A reader holds `turns` while it stages."""

    def __init__(self, store: Store, writers: Writers, new_source: Callable[[], Source]) -> None:
        self._store = store
        self._writers = writers
        self._new_source = new_source
        count, self._round_bytes = local_rounds(store.pool.capacity)
        self.turns = asyncio.Semaphore(count)

    def round_bytes(self, tenant: str) -> int:
        """The most that a reader should stage at once."""
        return round_bytes(self._store, tenant, self._round_bytes)

    @asynccontextmanager
    async def subscribe(self, query: Query) -> AsyncIterator[Subscription | None]:
        """The source's offer for a query, or None if it cannot be read now."""
        if not may_read_locally(self._store):
            yield None
            return
        answered = asyncio.Event()
        subscription = Subscription(self._new_source(), answered.set)
        tasks = [asyncio.ensure_future(subscription.follow(query))]
        try:
            await answered.wait()
            yield None if subscription.failure else subscription
        finally:
            await stop_all(tasks)

    @asynccontextmanager
    async def stage(
        self,
        subscription: Subscription,
        piece: Piece,
        frame: Frame,
        keys: np.ndarray,
        positions: np.ndarray,
    ) -> AsyncIterator[Staged]:
        """Read part of an offered piece of some blocks, into slots of `frame`."""
        # It claims no region, so it neither waits for a writer nor holds one up.
        async with self._writers.write(frame.space, keys, [], slow=True) as write:
            parts = [(frame, frame.region.layers)]
            (slots,) = await write.reserve(0, len(keys), parts, piece.length, private=True)
            if len(slots.extents) < len(keys):
                raise PullFailed("the source's pool has no room to read its disk; recompute")
            addresses = self._store.addresses(slots.extents)
            if not await fill(write, {subscription: [Copy(piece, frame, positions, addresses)]}):
                raise PullFailed("the source has lost a block that it offered; recompute it")
            yield Staged(addresses, write)
