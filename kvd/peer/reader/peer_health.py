"""Tracks the nodes that kept a pull waiting, which the directory may go on naming for a while."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from cachetools import TTLCache

from kvd.errors import PullFailed
from kvd.fetch.tasks import stop_all
from kvd.peer.addresses import Address

_PROBE_AFTER = 2.0  # seconds


class PeerHealth:
    """Which nodes are worth asking. An unhealthy one is probed in the background, not by pulls."""

    def __init__(self, ping: Callable[[Address], Awaitable[None]]) -> None:
        self._ping = ping
        self._failed_at: TTLCache[Address, float] = TTLCache(4096, 3600)
        self._probes: dict[Address, asyncio.Task[None]] = {}

    def mark_unhealthy(self, address: Address) -> None:
        self._failed_at[address] = time.monotonic()

    @property
    def unhealthy(self) -> list[Address]:
        return list(self._failed_at)

    def is_healthy(self, address: Address) -> bool:
        """Whether to ask the node. For an unhealthy one, this starts a probe if one is due."""
        failed_at = self._failed_at.get(address)
        if failed_at is None:
            return True
        if time.monotonic() - failed_at > _PROBE_AFTER and address not in self._probes:
            self._probes[address] = asyncio.ensure_future(self._probe(address))
        return False

    async def stop(self) -> None:
        await stop_all(list(self._probes.values()))

    async def _probe(self, address: Address) -> None:
        try:
            await self._ping(address)
            self._failed_at.pop(address, None)
        except PullFailed:
            self.mark_unhealthy(address)
        finally:
            del self._probes[address]
