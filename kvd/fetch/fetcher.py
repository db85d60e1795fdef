"""One round of a pull: reserve slots, have the sources fill them, and commit or quarantine."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from kvd.fetch import metrics
from kvd.fetch.inventory import Inventory, common_runs, take_inventory
from kvd.fetch.selection import fetches_for
from kvd.fetch.source import Copy, Source
from kvd.fetch.subscription import Subscription
from kvd.fetch.tasks import all_or_none
from kvd.geometry.model import Space
from kvd.geometry.shard import Want
from kvd.store import Slots, Store, Write, Writers, first_occurrences

_Copies = dict[Subscription, list[Copy]]


class Round(NamedTuple):
    """Some blocks of one space, which are fetched and committed together."""

    space: Space
    wants: tuple[Want, ...]
    keys: np.ndarray
    positions: np.ndarray  # of the keys, among the pull's


class Outcome(NamedTuple):
    """What a round has committed."""

    moved: int  # bytes
    stored: int  # the leading keys that had room


class Fetcher:
    """Runs the rounds of all the node's pulls, at most `max_pulls` from the same sources."""

    def __init__(self, store: Store, writers: Writers, max_pulls: int) -> None:
        self._store = store
        self._writers = writers
        self._max_pulls = max_pulls
        self._turns: WeakValueDictionary[frozenset[str], asyncio.Semaphore] = WeakValueDictionary()
        self._quarantines: set[asyncio.Task[None]] = set()

    async def fetch(
        self, work: Round, subscriptions: Sequence[Subscription], pins: ExitStack
    ) -> Outcome | None:
        """Store what the round's blocks lack, and pin them in `pins`.

        None if a source has lost a block that it offered. Nothing is stored then.
        """
        total, first = len(work.keys), first_occurrences(work.keys)
        if first is not None:
            work = work._replace(keys=work.keys[first], positions=work.positions[first])
        regions = [want.region for want in work.wants]
        async with (
            self._turn(subscriptions),
            self._writers.write(work.space, work.keys, regions) as write,
        ):
            slots, copies = await self._reserve(write, work, subscriptions)
            if not await self._fill(write, copies):
                return None
            write.commit(slots)
            pins.enter_context(self._store.hold(work.space, write.hold.rows))
            stored = write.count
        moved = sum(copy.size for own in copies.values() for copy in own)
        if stored == len(work.keys):
            return Outcome(moved, total)
        return Outcome(moved, stored if first is None else int(first[stored]))

    @asynccontextmanager
    async def _turn(self, subscriptions: Sequence[Subscription]) -> AsyncIterator[None]:
        """Wait for a turn. They are counted by source, so that a stalled one holds up no other."""
        names = frozenset(subscription.source.name for subscription in subscriptions)
        turns = self._turns.setdefault(names, asyncio.Semaphore(self._max_pulls))
        with metrics.WAITING.labels("turn").track_inprogress():
            await turns.acquire()
        try:
            yield
        finally:
            turns.release()

    async def _reserve(
        self, write: Write, work: Round, subscriptions: Sequence[Subscription]
    ) -> tuple[list[Slots], _Copies]:
        """Reserve slots for what is lacking now: another pull may just have brought some of it."""
        inventories = [await take_inventory(self._store, work.space, write.hold.rows)]
        for subscription in subscriptions:
            holdings, kinds = subscription.offered[work.space]
            inventories.append(Inventory(holdings, kinds[work.positions[: write.count]]))
        reserved: list[Slots] = []
        copies: _Copies = {}
        async for keys, held in common_runs(inventories):
            local, *offered = (holding.shape for holding in held)
            fetches = fetches_for(work.space, work.wants, local, tuple(offered))
            if not fetches or keys.start >= write.count:
                continue
            parts = [(fetch.frame, fetch.frame.region.layers) for fetch in fetches]
            length = fetches[0].piece.length
            found = await write.reserve(keys.start, keys.stop, parts, length, private=True)
            reserved += found
            for fetch, slots in zip(fetches, found, strict=True):
                if len(slots.extents) and fetch.size:
                    positions = work.positions[keys][: len(slots.extents)]
                    addresses = self._store.addresses(slots.extents)
                    copy = Copy(fetch.piece, fetch.frame, positions, addresses)
                    copies.setdefault(subscriptions[fetch.source], []).append(copy)
        return reserved, copies

    async def _fill(self, write: Write, copies: _Copies) -> bool:
        """Have all the sources fill their slots at once. False if one has lost a block."""
        for subscription in copies:
            subscription.check()
        try:
            return all(await all_or_none(*(s.fill(own) for s, own in copies.items())))
        except BaseException:
            task = asyncio.create_task(_fence([s.source for s in copies], write.quarantine().lift))
            self._quarantines.add(task)
            task.add_done_callback(self._quarantines.discard)
            raise


async def _fence(sources: Sequence[Source], lift: Callable[[], None]) -> None:
    """Lift a quarantine once none of the sources can write to its slots."""
    await asyncio.gather(*(source.fence() for source in sources))
    lift()
