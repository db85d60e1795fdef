"""The source's side of one pull: the blocks that a reader may have, pinned until it ends."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from kvd.errors import PullFailed
from kvd.fetch.inventory import Inventories, take_inventory
from kvd.fetch.pins import Pins
from kvd.geometry.model import Model, Space, tenant_of
from kvd.peer.tickets import lease_ended
from kvd.store import Lease, Store
from kvd.system import turns

_POLL_SECONDS = 0.1


class Offer:
    """The blocks that a reader may have: with a lease, only its own.

    They stay pinned until `close`, even if the lease ends meanwhile.
    """

    def __init__(self, store: Store, lease: Lease | None, model: Model, keys: np.ndarray) -> None:
        if lease and lease.model != model:
            raise PullFailed(
                "the ticket is for another model; both sides need the same name, geometry, dtype "
                "and block_tokens"
            )
        self._store = store
        self._lease = lease
        self._keys = keys
        self._exit = ExitStack()
        self._pins = self._exit.enter_context(Pins(store))
        self._changed = asyncio.Event()
        self.rows: dict[Space, np.ndarray] = {}  # 0 for a block that is not offered

    async def pin(self, spaces: Sequence[Space], may_slide: bool = False) -> None:
        """Pin what is offered, and no more: the wait for a pending lease may last for hours."""
        for space in spaces:
            if lease := self._lease:
                only = partial(_leased, lease, await _rows_in_order(lease, space))
                hold = await self._pins.hold_found(space, self._keys, only)
            else:
                hold = await self._pins.hold_found(space, self._keys)
            self.rows[space] = hold.rows
            if may_slide and self._store.shares.is_shared:
                hold.let_slide()

    async def wait_until_unwelcome(self) -> None:
        """Return when the lease has ended, and its tenant pins room that it has borrowed."""
        shares = self._store.shares
        if not (self._lease and shares.is_shared):
            return await asyncio.Future()
        await self._lease.ended.wait()
        while not shares.pins_too_much(tenant_of(self._lease.model)):
            await asyncio.sleep(_POLL_SECONDS)

    def narrow(self, rows: dict[Space, np.ndarray]) -> None:
        """Offer and pin only these of the rows. Call it before the first offer."""
        with Pins(self._store) as before:
            before.take_over(self._pins)
            for space, kept in rows.items():
                self.rows[space] = self._pins.hold(space, kept).rows

    def close(self) -> None:
        self._exit.close()

    async def inventories(self) -> AsyncIterator[Inventories]:
        """What is there now, and again after each put that a pending lease is waiting for."""
        lease = self._lease
        expected = lease.wants if lease and lease.pending else {}
        if lease and expected:
            offered = np.concatenate([np.arange(0), *self.rows.values()])
            self._exit.enter_context(self._store.watching(offered, self._changed))
            watch = asyncio.ensure_future(lease.ended.wait())
            watch.add_done_callback(lambda _: self._changed.set())
            self._exit.callback(watch.cancel)
        while True:
            self._changed.clear()
            ended = lease and lease.ended.is_set()
            found = {
                space: await take_inventory(self._store, space, rows, expected.get(space, ()))
                for space, rows in self.rows.items()
            }
            awaited = any(inventory.growing.any() for inventory in found.values())
            if ended and awaited:
                raise lease_ended()
            yield found
            if not awaited:
                return
            await self._changed.wait()


async def _rows_in_order(lease: Lease, space: Space) -> np.ndarray:
    """A lease's rows of one space, and 0."""
    if lease.ended.is_set():
        raise lease_ended()
    rows = np.append(0, lease.holds[space].rows if space in lease.holds else 0)
    return await asyncio.to_thread(np.sort, rows) if turns.is_long([len(rows)]) else np.sort(rows)


def _leased(lease: Lease, leased: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """These rows, with 0 for those that are not `leased`. Once it ends, others may take those."""
    if lease.ended.is_set():
        raise lease_ended()
    return rows * (leased.take(leased.searchsorted(rows), mode="clip") == rows)
