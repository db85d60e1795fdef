"""Runs plans."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from kvd.geometry.model import OPERATOR
from kvd.geometry.plan import Move

T = TypeVar("T")


class Mover(Protocol):
    @property
    def dma_run(self) -> int | None:
        """The shortest run that goes straight between a worker and a slot by DMA, if any does."""

    async def run(self, moves: Sequence[Move], to_pool: bool, tenant: str = OPERATOR) -> None:
        """Copy. However this ends, cancelled too, nothing touches either side any more."""


async def drained(work: "asyncio.Future[T]", abandon: Callable[[], None] = lambda: None) -> T:
    """Wait for work on another thread. If cancelled, ask it to stop, and wait all the same."""
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        abandon()
        while not work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        raise
