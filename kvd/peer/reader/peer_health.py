"""Nodes that kept a pull waiting, which the directory may go on naming for a while."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from cachetools import TTLCache

from kvd.errors import PullFailed
from kvd.fetch.tasks import stop_all
from kvd.peer.addresses import Address

_REST = 2.0  # seconds before a suspect is tried again


class Suspects:
    """No request waits for a suspect: it is cleared by a call in the background."""

    def __init__(self, ping: Callable[[Address], Awaitable[None]]) -> None:
        self._ping = ping
        self._since: TTLCache[Address, float] = TTLCache(4096, 3600)
        self._probes: dict[Address, asyncio.Task[None]] = {}

    def add(self, address: Address) -> None:
        self._since[address] = time.monotonic()

    def trusts(self, address: Address) -> bool:
        since = self._since.get(address)
        if since is not None and time.monotonic() - since > _REST and address not in self._probes:
            self._probes[address] = asyncio.ensure_future(self._probe(address))
        return since is None

    async def stop(self) -> None:
        await stop_all(list(self._probes.values()))

    async def _probe(self, address: Address) -> None:
        try:
            await self._ping(address)
            self._since.pop(address, None)
        except PullFailed:
            self.add(address)
        finally:
            del self._probes[address]
