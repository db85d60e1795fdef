"""Makes the blocks that are in the pool durable, and counts those that are not."""

import asyncio

import numpy as np

from kvd.disk.backlog import KEPT, UNFINISHED, WAITING, Backlog
from kvd.disk.blocks import Blocks
from kvd.disk.waiting import Signal
from kvd.geometry.model import Space
from kvd.store import EventKind, Store
from kvd.system import turns
from kvd.system.turns import STEP

_OTHER, _WHOLE, _EVICTED = range(3)  # a listed block, by its row in the pool
_SPACES_STEP = 16  # between two turns of the event loop


class Flush:
    """One flush. Blocks that are put after `list_blocks` do not hold it up."""

    def __init__(self, store: Store, blocks: Blocks, backlog: Backlog, changed: Signal) -> None:
        self._store, self._blocks, self._backlog, self._changed = store, blocks, backlog, changed
        self._listed: list[tuple[Space, np.ndarray, np.ndarray]] = []  # keys, and the pool's rows
        self._fates = np.zeros(store.used_rows, np.uint8)
        self._is_kept: np.ndarray | None = None  # by the disk's row

    async def list_blocks(self, tenant: str | None) -> None:
        for start in range(0, used := len(self._fates), STEP):
            self._backlog.catch_up()
            batches = self._store.blocks_in(np.arange(start, min(start + STEP, used)))
            for number, batch in enumerate(batches, 1):
                if tenant in (None, batch.space.tenant):
                    self._listed.append((batch.space, batch.keys.copy(), batch.rows))
                    self._fates[batch.rows[batch.whole()]] = _WHOLE
                if not number % _SPACES_STEP:
                    await asyncio.sleep(0)
                    self._backlog.catch_up()
            await asyncio.sleep(0)

    def note_leaving(self, rows: np.ndarray, kinds: np.ndarray) -> None:
        """A block that the pool evicts is still owed to the disk. One that is removed is not."""
        rows, first = np.unique(rows, return_index=True)
        listed = rows < len(self._fates)
        listed[listed] = self._fates[rows[listed]] == _WHOLE
        is_evicted = kinds[first[listed]] == EventKind.EVICTED
        self._fates[rows[listed]] = np.where(is_evicted, _EVICTED, _OTHER)

    async def write(self) -> None:
        """Try once to write each block, and commit."""
        for space, keys, _ in self._listed:
            self._backlog.catch_up()
            self._backlog.add(space, keys, partial=True)
            self._keep(space, keys)
            await turns.stand_back()
        for space, keys, _ in self._listed:
            await self._wait_for(space, keys)
            await asyncio.sleep(0)
        await asyncio.gather(*(v.commit() for v in self._blocks.volumes.values() if v.is_loaded))

    async def keep(self) -> None:
        """Pin these blocks until `end`: a full disk may evict some to write the others."""
        if self._is_kept is None:
            self._is_kept = np.zeros(len(self._blocks.rows), np.bool_)
            self._backlog.keeping.append(self._is_kept)
            for space, keys, _ in self._listed:
                self._keep(space, keys)
                await asyncio.sleep(0)

    def end(self) -> None:
        if (is_kept := self._is_kept) is not None:
            self._is_kept = None
            self._backlog.keeping[:] = [k for k in self._backlog.keeping if k is not is_kept]
            turns.to_the_end(self._releasing(is_kept), len(self._fates) > STEP)

    async def count(self) -> int:
        """How many blocks are or were whole in the pool, and would not survive a power cut."""
        blocks, count = self._blocks, 0
        for space, keys, pool_rows in self._listed:
            self._backlog.catch_up()
            rows = blocks.find(space, keys)
            unsafe = ~blocks.shapes.whole[blocks.readable(rows)]
            for number, volume in blocks.volumes.items():
                here = (blocks.rows["drive"][rows] == number) & (blocks.rows["shape"][rows] != 0)
                unsafe |= here & np.isin(blocks.rows["slot"][rows], volume.uncommitted())
            owed = self._store.has_whole(space, keys) | (self._fates[pool_rows] == _EVICTED)
            count += int((unsafe & owed).sum())
            await asyncio.sleep(0)
        return count

    def _keep(self, space: Space, keys: np.ndarray) -> None:
        if self._is_kept is not None:
            self._is_kept[rows := self._blocks.find(space, keys)] = True
            self._backlog.keep(rows)

    def _releasing(self, is_kept: np.ndarray) -> turns.Steps[None]:
        for span in turns.spans(0, self._blocks.ranking.used_rows):
            rows = span.start + np.flatnonzero(is_kept[span])
            self._backlog.release(rows[self._blocks.rows["pins"][rows] == KEPT])
            yield

    async def _wait_for(self, space: Space, keys: np.ndarray) -> None:
        while len(keys):
            states = self._blocks.rows["pins"][self._blocks.find(space, keys)]
            if (unfinished := states == UNFINISHED).any():
                self._backlog.add(space, keys[unfinished], partial=True)
            if len(keys := keys[states >= WAITING]):
                await self._changed.wait()
