"""Has sources fill reserved slots, and bounds what a hung one can keep of the pool."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvd.fetch.source import Copy, Source
from kvd.fetch.subscription import Subscription
from kvd.fetch.tasks import all_or_none
from kvd.store import Store, Write

Copies = dict[Subscription, list[Copy]]

_fences: set[asyncio.Task[None]] = set()  # the event loop keeps no task alive


class Rounds(NamedTuple):
    """How many rounds may run at once, and the bytes of each."""

    at_once: int
    size: int


def local_rounds(capacity: int) -> Rounds:
    """Rounds that together take an eighth of a pool: nothing can fence off a hung drive's read."""
    size = min(capacity // 16, 256 << 20)
    return Rounds(min(capacity // 8 // size, 8), size)


def round_bytes(store: Store, tenant: str, most: int) -> int:
    """The size of a tenant's rounds: its private slots must fit in its share."""
    return min(most, store.shares.of(tenant) // 8) if store.shares.is_shared else most


def may_read_locally(store: Store) -> bool:
    """Whether the pool can afford one more read that hangs."""
    usage = store.usage()
    return usage.quarantined <= usage.capacity // 4


async def fill(write: Write, copies: Copies) -> bool:
    """Have all the sources fill their slots at once. False if one has lost a block.

    If it fails or is cancelled, the write's slots stay in quarantine until each source is fenced.
    """
    for subscription in copies:
        subscription.check()
    try:
        return all(await all_or_none(*(s.fill(own) for s, own in copies.items())))
    except BaseException:
        task = asyncio.create_task(_fence([s.source for s in copies], write.quarantine().lift))
        _fences.add(task)
        task.add_done_callback(_fences.discard)
        raise


async def _fence(sources: Sequence[Source], lift: Callable[[], None]) -> None:
    """Lift a quarantine once none of the sources can write to its slots."""
    await asyncio.gather(*(source.fence() for source in sources))
    lift()
