"""Drops what the disk must not keep: blocks that are too old, or have lost their prefix."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from kvd.disk.backlog import IDLE
from kvd.disk.blocks import Blocks, groups
from kvd.disk.waiting import Signal, within
from kvd.store import Store

_SECONDS = 60.0  # between sweeps, unless there is a cause
_REST = 10  # after a sweep, so many times as long as it took


class Upkeep:
    """Sweeps the index. `all_here()` tells whether no drive is away."""

    def __init__(self, store: Store, blocks: Blocks, all_here: Callable[[], bool]) -> None:
        self._store, self._blocks, self._all_here = store, blocks, all_here
        self._turn = asyncio.Lock()
        self._removals, self._removed = 0, Signal()

    @contextmanager
    def removing(self) -> Iterator[None]:
        """Drop no orphans meanwhile. They may be the removal's, to count and to tell as removed."""
        self._removals += 1
        try:
            yield
        finally:
            self._removals -= 1
            self._removed.set()

    async def run(self) -> None:
        blocks = self._blocks
        pause = min(max((blocks.max_age or np.inf) / 4, 0.1), _SECONDS)
        while True:
            await within(pause, blocks.orphaned.wait())
            began = time.monotonic()
            await self.sweep()
            await asyncio.sleep((time.monotonic() - began) * _REST)

    async def sweep(self) -> None:
        blocks = self._blocks
        async with self._turn:
            if blocks.max_age:
                async for rows in blocks.scan(lambda rows: rows["shape"] != 0):
                    blocks.counts["expired"] += blocks.drop(rows[blocks.expired(rows)])
            async for rows in blocks.scan(lambda r: (r["shape"] == 0) & (r["pins"] == IDLE)):
                self._drop_names(rows)
        await self.drop_orphans()

    async def drop_orphans(self) -> None:
        blocks = self._blocks
        async with self._turn:
            if blocks.orphaned.is_set():
                blocks.orphaned.clear()
                seen = np.zeros(len(blocks.rows), np.uint8)
                async for rows in blocks.scan(lambda rows: rows["space"] != 0):
                    await self._removed.until(lambda: not self._removals)
                    orphans = rows[blocks.ranking.orphans(rows, seen)]
                    blocks.counts["evicted"] += blocks.drop(orphans)

    def _drop_names(self, rows: np.ndarray) -> None:
        """Drop the rows whose blocks are neither in the pool nor on a drive that may return."""
        blocks = self._blocks
        if not self._all_here():
            rows = rows[blocks.rows["drive"][rows] == 0]
        for number, places in groups(blocks.rows["space"][rows]):
            found = self._store.find(blocks.spaces[number], blocks.ranking.keys(rows[places]))
            blocks.drop(rows[places][found == 0])
