"""The source's side of one pull: the blocks that a reader may have, pinned until it ends."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack

import numpy as np

from kvd.errors import PullFailed
from kvd.fetch.inventory import Inventory, hold_found, take_inventory
from kvd.geometry.model import Model, Space
from kvd.peer.tickets import lease_ended
from kvd.store import Lease, Store


class Offer:
    """With a lease, only its blocks are offered. They stay pinned even if it ends meanwhile."""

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
        self._awaited: dict[Space, set[int]] | None = None  # the first words of growing keys
        self._changed = asyncio.Event()
        self.rows: dict[Space, np.ndarray] = {}  # 0 for a block that is not offered

    async def pin(self, spaces: Sequence[Space]) -> None:
        for space in spaces:
            rows = self._exit.enter_context(await hold_found(self._store, space, self._keys)).rows
            if self._lease:
                if self._lease.ended.is_set():
                    raise lease_ended()
                leased = self._lease.holds.get(space)
                rows = rows * np.isin(rows, leased.rows if leased else [])
            self.rows[space] = rows

    def close(self) -> None:
        self._exit.close()

    async def inventories(self) -> AsyncIterator[dict[Space, Inventory]]:
        """What is there now, and again after each put that a pending lease is waiting for."""
        lease = self._lease
        expected = lease.wants if lease and lease.pending else {}
        if lease and expected:
            self._store.on_commit.append(self._on_commit)
            self._exit.callback(self._store.on_commit.remove, self._on_commit)
            self._store.on_remove.append(self._on_remove)
            self._exit.callback(self._store.on_remove.remove, self._on_remove)
            watch = asyncio.ensure_future(lease.ended.wait())
            watch.add_done_callback(lambda _: self._changed.set())
            self._exit.callback(watch.cancel)
        while True:
            ended = lease and lease.ended.is_set()
            self._changed.clear()
            self._awaited = None
            found = {
                space: await take_inventory(self._store, space, rows, expected.get(space, ()))
                for space, rows in self.rows.items()
            }
            self._awaited = {
                space: set(self._keys[found[space].growing, 0].tolist()) for space in found
            }
            if ended and any(self._awaited.values()):
                raise lease_ended()
            yield found
            if not any(self._awaited.values()):
                return
            await self._changed.wait()

    def _on_remove(self, space: Space, _: np.ndarray) -> None:
        if space in self.rows:
            self._changed.set()

    def _on_commit(self, space: Space, keys: np.ndarray) -> None:
        awaited = self._awaited
        if awaited is None or (
            space in awaited and not awaited[space].isdisjoint(keys[:, 0].tolist())
        ):
            self._changed.set()
