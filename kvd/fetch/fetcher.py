"""One round of a pull: reserve slots, have the sources fill them, and commit or quarantine."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from kvd.fetch import metrics
from kvd.fetch.filling import Copies, fill, local_rounds, round_bytes
from kvd.fetch.inventory import Inventory, common_runs, take_inventory
from kvd.fetch.pins import Pins
from kvd.fetch.selection import fetches_for
from kvd.fetch.source import Copy, Source
from kvd.fetch.subscription import Subscription
from kvd.geometry.model import Space
from kvd.geometry.shard import Want
from kvd.store import Slots, Store, Write, Writers, first_occurrences
from kvd.system import turns

_ROUND_BYTES = 256 << 20  # of a pull's slots, at most, that a failure puts in quarantine
_ROUND_KEYS = 4096


class Round(NamedTuple):
    """Some blocks of one space, which are fetched and committed together."""

    space: Space
    wants: tuple[Want, ...]
    keys: np.ndarray
    positions: np.ndarray  # of the keys, among the pull's


class Outcome(NamedTuple):
    """What a round has committed."""

    moved: dict[Source, int]  # bytes
    stored: int  # the leading keys that had room


class Fetcher:
    """Runs the node's pulls in rounds, at most `max_pulls` of a tenant from the same sources.

    Rounds that want the same blocks go one after the other, so the later ones find them there.
    A put never waits for a round.
    """

    def __init__(self, store: Store, writers: Writers, max_pulls: int) -> None:
        self._store = store
        self._writers = writers
        self._max_pulls = max_pulls
        self._turns: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()
        self._local = local_rounds(store.pool.capacity)
        self._local_turns = asyncio.Semaphore(self._local.at_once)
        self._asking: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by tenant

    def pace(self, tenant: str, block_bytes: int, sources: Sequence[Source]) -> tuple[int, int]:
        """How many rounds a pull runs at a time, and how many blocks of this size make one."""
        local = [source.is_local for source in sources]
        size = round_bytes(self._store, tenant, self._local.size if any(local) else _ROUND_BYTES)
        keys = max(size // block_bytes, 1)
        if any(local):
            # With one at a time, the drive would idle between one round and the next.
            return 2 if all(local) else 1, min(keys, turns.STEP)
        # Small blocks take long to reserve and commit, so that is done while others travel.
        return (2, min(keys // 2, _ROUND_KEYS)) if keys > _ROUND_KEYS // 2 else (1, keys)

    async def fetch(
        self,
        work: Round,
        subscriptions: Sequence[Subscription],
        pins: Pins,
        order: asyncio.Lock,
    ) -> Outcome | None:
        """Store what the round's blocks lack, and pin them in `pins`.

        Rounds with the same `order` reserve one after the other, so the first get the room.
        None if a source has lost a block that it offered. Nothing is stored then.
        """
        total, first = len(work.keys), first_occurrences(work.keys)
        if first is not None:
            work = work._replace(keys=work.keys[first], positions=work.positions[first])
        regions = [want.region for want in work.wants]
        async with AsyncExitStack() as stack:
            async with order:
                await stack.enter_async_context(self._turn(work, subscriptions))
                write = await stack.enter_async_context(
                    self._writers.write(work.space, work.keys, regions, slow=True)
                )
                await turns.stand_back(write.count)
                was_whole = self._store.whole(work.space, write.hold.rows, work.wants)
                slots, copies = await self._reserve(write, work, subscriptions)
            if not await fill(write, copies):
                return None
            await self._writers.wait_for_puts(write)
            overtaken = self._store.whole(work.space, write.hold.rows, work.wants)
            overtaken &= ~was_whole[: write.count]
            write.commit(list(_without(slots, overtaken)) if overtaken.any() else slots)
            pins.hold(work.space, write.hold.rows)
            stored = write.count
        moved = {s.source: sum(copy.size for copy in own) for s, own in copies.items()}
        if stored == len(work.keys):
            return Outcome(moved, total)
        return Outcome(moved, stored if first is None else int(first[stored]))

    @asynccontextmanager
    async def _turn(
        self, work: Round, subscriptions: Sequence[Subscription]
    ) -> AsyncIterator[None]:
        """Wait for a turn. They are counted by source, so that a stalled one holds up no other."""
        tenant = work.space.tenant
        names = frozenset(s.source.name for s in subscriptions if not s.source.is_local)
        local = (s.offered[work.space] for s in subscriptions if s.source.is_local)
        reads_locally = any(inventory.begun[work.positions].any() for inventory in local)
        async with AsyncExitStack() as taken:
            with metrics.WAITING.labels("turn").track_inprogress():
                if names:
                    new = asyncio.Semaphore(self._max_pulls)
                    await taken.enter_async_context(self._turns.setdefault((tenant, names), new))
                if reads_locally:
                    # One round of each tenant stands in line, so tenants take turns.
                    async with self._asking[tenant]:
                        await taken.enter_async_context(self._local_turns)
            yield

    async def _reserve(
        self, write: Write, work: Round, subscriptions: Sequence[Subscription]
    ) -> tuple[list[Slots], Copies]:
        """Reserve slots for what is lacking now: another pull may just have brought some of it."""
        inventories = [await take_inventory(self._store, work.space, write.hold.rows)]
        for subscription in subscriptions:
            holdings, kinds = subscription.offered[work.space]
            inventories.append(Inventory(holdings, kinds[work.positions[: write.count]]))
        reserved: list[Slots] = []
        copies: Copies = {}
        near = sum(subscription.source.is_local for subscription in subscriptions)
        async for keys, held in common_runs(inventories):
            local, *offered = (holding.shape for holding in held)
            fetches = fetches_for(work.space, work.wants, local, tuple(offered), near)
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


def _without(reserved: Sequence[Slots], blocks: np.ndarray) -> Iterator[Slots]:
    """The slots of all but these blocks, in runs."""
    for slots in reserved:
        kept = ~blocks[slots.start : slots.start + len(slots.extents)]
        edges = np.flatnonzero(np.diff(kept, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            yield slots._replace(start=slots.start + start, extents=slots.extents[start:stop])
