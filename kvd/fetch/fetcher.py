"""One round of a pull: reserve slots, have the sources fill them, and commit or quarantine."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from kvd.fetch.inventory import Inventory, stretches, take_inventory
from kvd.fetch.selection import fetches_for
from kvd.fetch.tasks import stop_all
from kvd.geometry.model import Space
from kvd.geometry.shard import Want
from kvd.peer import messages, metrics
from kvd.peer.addresses import Address
from kvd.peer.nixl.agents import Agent, Agents
from kvd.peer.reader.source import Remote, Source
from kvd.store import Slots, Store, Write, Writers, first_occurrences
from kvd.v1 import peer_pb2 as pb


class Round(NamedTuple):
    space: Space
    group: int  # its position among the pull's groups
    wants: tuple[Want, ...]
    keys: np.ndarray
    positions: np.ndarray  # of the keys, among the pull's


class _Order:
    """What one source is to write."""

    def __init__(self) -> None:
        self.copies: list[pb.Write.Copy] = []
        self.size = 0


class Fetcher:
    def __init__(self, store: Store, writers: Writers, agents: Agents, max_pulls: int) -> None:
        self._store = store
        self._writers = writers
        self._agents = agents
        self._max_pulls = max_pulls
        self._turns: WeakValueDictionary[frozenset[Address], asyncio.Semaphore]
        self._turns = WeakValueDictionary()

    async def fetch(
        self, work: Round, sources: Sequence[Source], pins: ExitStack
    ) -> tuple[int, int]:
        """Returns the bytes moved, and how many leading keys had room. `pins` keeps those."""
        total, first = len(work.keys), first_occurrences(work.keys)
        if first is not None:
            work = work._replace(keys=work.keys[first], positions=work.positions[first])
        regions = [want.region for want in work.wants]
        async with (
            self._turn(sources),
            self._writers.write(work.space, work.keys, regions) as write,
        ):
            slots, orders = await self._reserve(write, work, sources)
            await self._transfer(write, orders)
            write.commit(slots)
            pins.enter_context(self._store.hold(work.space, write.hold.rows))
            stored = write.count
        moved = sum(order.size for order in orders.values())
        if stored == len(work.keys):
            return moved, total
        return moved, stored if first is None else int(first[stored])

    @asynccontextmanager
    async def _turn(self, sources: Sequence[Source]) -> AsyncIterator[None]:
        """Turns are counted by source, so that a stalled node cannot take those of the others."""
        nodes = frozenset(source.address for source in sources if isinstance(source, Remote))
        turns = self._turns.setdefault(nodes, asyncio.Semaphore(self._max_pulls))
        with metrics.WAITING.labels("turn").track_inprogress():
            await turns.acquire()
        try:
            yield
        finally:
            turns.release()

    async def _reserve(
        self, write: Write, work: Round, sources: Sequence[Source]
    ) -> tuple[list[Slots], dict[Remote, _Order]]:
        """Slots for what is lacking now: another pull may just have brought some of it."""
        inventories = [await take_inventory(self._store, work.space, write.hold.rows)]
        for source in sources:
            holdings, kinds = (source.offered or {})[work.space]
            inventories.append(Inventory(holdings, kinds[work.positions[: write.count]]))
        reserved: list[Slots] = []
        orders: dict[Remote, _Order] = {}
        async for keys, held in stretches(inventories):
            local, *offered = (holding.shape for holding in held)
            fetches = fetches_for(work.space, work.wants, local, tuple(offered))
            if not fetches or keys.start >= write.count:
                continue
            parts = [(fetch.frame, fetch.frame.region.layers) for fetch in fetches]
            length = fetches[0].piece.length
            found = await write.reserve(keys.start, keys.stop, parts, length, private=True)
            reserved += found
            for fetch, slots in zip(fetches, found, strict=True):
                source, count = sources[fetch.source], len(slots.extents)
                if isinstance(source, Remote) and count and fetch.size:
                    order = orders.setdefault(source, _Order())
                    order.size += fetch.size * count
                    order.copies.append(
                        pb.Write.Copy(
                            group=work.group,
                            piece=messages.piece_message(fetch.piece),
                            region=messages.region_message(fetch.frame.region),
                            keys=work.positions[keys][:count].astype("<u4").tobytes(),
                            slots=self._store.addresses(slots.extents).astype("<u8").tobytes(),
                        )
                    )
        return reserved, orders

    async def _transfer(self, write: Write, orders: dict[Remote, _Order]) -> None:
        for source in orders:
            if source.failure:
                raise source.failure
        with ExitStack() as stack:
            agents = [
                stack.enter_context(self._agents.towards(source.address.host).in_use())
                for source in orders
            ]
            tasks = [
                asyncio.ensure_future(source.write(agent, order.copies, order.size))
                for agent, (source, order) in zip(agents, orders.items(), strict=True)
            ]
            try:
                await asyncio.gather(*tasks)
            except BaseException:
                _fence_off(write, agents)
                await stop_all(tasks)
                raise


def _fence_off(write: Write, agents: Sequence[Agent]) -> None:
    """A source may still write to the slots, until the agents that it knows are gone."""
    quarantine = write.quarantine()
    asyncio.gather(*(a.destroyed for a in agents)).add_done_callback(lambda _: quarantine.lift())
    for agent in agents:
        agent.retire()
