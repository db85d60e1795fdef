"""Drops blocks from every tier, so that no pull, write or restart brings them back."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

import numpy as np

from kvd.daemon.pulls import Pulls
from kvd.disk import Disk, DriveFailed
from kvd.errors import Unavailable
from kvd.fetch.removal import Removal
from kvd.geometry.model import Space
from kvd.peer.clearing.screen import Screen
from kvd.store import Store, earlier_places
from kvd.system import turns

_T = TypeVar("_T")


class Removals:
    """The pool goes first, since the disk writes whatever the pool still has."""

    def __init__(self, store: Store, disk: Disk | None, pulls: Pulls, screen: Screen) -> None:
        self._store = store
        self._disk = disk
        self._pulls = pulls
        self._screen = screen
        self._running: set[asyncio.Task[Any]] = set()  # the event loop keeps no task alive

    async def remove(self, spaces: Sequence[Space], keys: np.ndarray) -> int:
        """Drop these keys' blocks. Returns how many there were, in either tier."""
        return await self._to_the_end(self._remove(spaces, keys))

    async def clear(self, model_name: str | None, tenant: str | None) -> tuple[int, int]:
        """Drop the blocks of a model and a tenant, where None is any. Counts them in each tier."""
        return await self._to_the_end(self._clear(model_name, tenant))

    async def _to_the_end(self, work: Coroutine[Any, Any, _T]) -> _T:
        """A caller that gives up must not leave on disk what has gone from the pool."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            return await asyncio.shield(task)
        except DriveFailed as error:
            raise Unavailable(str(error)) from None

    async def _remove(self, spaces: Sequence[Space], keys: np.ndarray) -> int:
        with self._pulls.removing(Removal(spaces=frozenset(spaces), keys=keys)):
            await self._screen.note_removed(spaces, keys)
            if not self._disk:
                return await self._store.remove(spaces, keys)
            count = await self._count(self._disk, spaces, keys)
            await self._store.remove(spaces, keys)
            # A drive that was still loading has more than it showed.
            return max(count, await self._disk.remove(spaces, keys))

    async def _clear(self, model_name: str | None, tenant: str | None) -> tuple[int, int]:
        with self._pulls.removing(Removal(model_name, tenant=tenant)):
            in_pool = await self._store.clear(model_name, tenant)
            return in_pool, await self._disk.clear(model_name, tenant) if self._disk else 0

    async def _count(self, disk: Disk, spaces: Sequence[Space], keys: np.ndarray) -> int:
        """How many of these blocks are in either tier."""
        count, is_first = 0, await turns.in_turns(earlier_places(keys)) < 0
        for space in spaces:
            for span in turns.spans(0, len(keys)):
                some = keys[span][is_first[span]]
                in_pool = self._store.begun(self._store.find(space, some))
                count += int((disk.inventory(space, some).begun | in_pool).sum())
                await asyncio.sleep(0)
        return count
