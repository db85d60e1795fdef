"""One pull: learn what the sources have, wait for what is to come, and fetch what is lacking."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from kvd.errors import no_room
from kvd.fetch.fetcher import Fetcher, Round
from kvd.fetch.inventory import STEP, hold_found, stretches, take_inventory
from kvd.fetch.selection import fetches_for, joined
from kvd.fetch.tasks import stop_all
from kvd.geometry.model import Model, Space
from kvd.geometry.piece import length_of
from kvd.geometry.shard import Wants
from kvd.peer import metrics
from kvd.peer.heartbeat_stream import Silence
from kvd.peer.reader.source import Source
from kvd.store import Store, kept, resumable

# A failure puts one round's slots in quarantine, and a put of the same blocks waits for one round.
_ROUND_BYTES = 256 << 20


class _Outlook(NamedTuple):
    """For each key of a group, with what this node and the sources have together."""

    whole: np.ndarray
    growing: np.ndarray
    lacking: np.ndarray  # whole, but not here
    length: np.ndarray


class Pull:
    """Until it is left, it pins the blocks that were here and those that it has fetched."""

    def __init__(
        self, store: Store, model: Model, wants: Wants, keys: np.ndarray, sources: Sequence[Source]
    ) -> None:
        self._store = store
        self._model = model
        self._wants = {space: joined(wanted) for space, wanted in wants.items()}
        self._keys = keys
        self._sources = list(sources)
        self._changed = asyncio.Event()
        self._pins = ExitStack()
        self._tasks: list[asyncio.Task[None]] = []
        self.moved = 0  # bytes

    async def __aenter__(self) -> "Pull":
        arguments = (self._model, list(self._wants), self._keys, self._changed.set)
        self._tasks = [asyncio.ensure_future(s.follow(*arguments)) for s in self._sources]
        return self

    async def __aexit__(self, *_: Any) -> None:
        with self._pins:
            await stop_all(self._tasks)

    async def hear_all(self) -> None:
        """Wait for every source's offer."""
        while not self._all_have_offered():
            self._changed.clear()
            await self._changed.wait()

    async def hear_some(self, patience: float) -> None:
        """Go on with the sources that make an offer in time."""
        timer = asyncio.get_running_loop().call_later(patience, self._give_up_on_silent)
        try:
            while any(s.offered is None and not s.failure for s in self._sources):
                self._changed.clear()
                await self._changed.wait()
        finally:
            timer.cancel()
        self._sources = [source for source in self._sources if not source.failure]

    async def fetch(self, fetcher: Fetcher) -> None:
        """Fetch the longest prefix that is to be had. Raises PoolFull if only some of it fits."""
        count, outlooks = await self._settled()
        for space, outlook in outlooks.items():
            needed = space.needed(count)
            # Only a short last block moves a window back.
            short = count and outlook.length[count - 1] < space.block_tokens
            start = kept(space, count).start if short else needed.start
            positions = start + np.flatnonzero(outlook.lacking[start:count])
            wants = self._wants[space]
            size = sum(space.bytes_of(want.region) for want in wants)
            step = min(max(_ROUND_BYTES // size, 1), STEP)
            for first in range(0, len(positions), step):
                some = positions[first : first + step]
                work = Round(space, list(outlooks).index(space), wants, self._keys[some], some)
                moved, stored = await fetcher.fetch(work, self._sources, self._pins)
                self.moved += moved
                if stored < len(some):
                    raise no_room(int(some[stored]), count)

    async def _settled(self) -> tuple[int, dict[Space, _Outlook]]:
        """The count, once no block that is still to come could raise it."""
        while True:
            self._changed.clear()
            with ExitStack() as pins:
                outlooks = {space: await self._outlook(space, pins) for space in self._wants}
                count = resumable({s: o.whole for s, o in outlooks.items()}, len(self._keys))
                hoped = {space: o.whole | o.growing for space, o in outlooks.items()}
                if count == resumable(hoped, len(self._keys)):
                    self._pins.push(pins.pop_all())
                    return count, outlooks
            self._all_have_offered()
            with metrics.WAITING.labels("blocks").track_inprogress():
                await self._changed.wait()

    async def _outlook(self, space: Space, pins: ExitStack) -> _Outlook:
        inventories = [source.offered[space] for source in self._sources if source.offered]
        hold = pins.enter_context(await hold_found(self._store, space, self._keys))
        inventories.insert(0, await take_inventory(self._store, space, hold.rows))
        whole, growing, lacking = np.zeros((3, len(self._keys)), np.bool_)
        outlook = _Outlook(whole, growing, lacking, np.zeros(len(self._keys), np.int64))
        async for keys, holdings in stretches(inventories):
            local, *offered = (holding.shape for holding in holdings)
            fetches = fetches_for(space, self._wants[space], local, tuple(offered))
            outlook.whole[keys] = fetches is not None
            outlook.growing[keys] = any(holding.growing for holding in holdings)
            outlook.lacking[keys] = bool(fetches)
            outlook.length[keys] = max(length_of(holding.shape) for holding in holdings)
        return outlook

    def _all_have_offered(self) -> bool:
        for source in self._sources:
            if source.failure:
                raise source.failure
        return all(source.offered is not None for source in self._sources)

    def _give_up_on_silent(self) -> None:
        for source in self._sources:
            if source.offered is None:
                source.fail(Silence("it did not answer in time"))
