"""The source behind one of this node's own tickets."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NoReturn

from kvd.fetch.inventory import Holding, Inventories, Inventory
from kvd.fetch.source import Copy, Query, Source
from kvd.peer.server.offer import Offer
from kvd.peer.tickets import lease_ended
from kvd.store import Lease, Store


class LocalLease(Source):
    """A lease on this node. It offers no pieces, which are here, but tells of those to come."""

    name = "this node"

    def __init__(self, store: Store, lease: Lease) -> None:
        self._store = store
        self._lease = lease

    async def offer(self, query: Query, report: Callable[[Inventories], None]) -> NoReturn:
        with closing(Offer(self._store, self._lease, query.model, query.keys)) as offer:
            await offer.pin(query.spaces, may_slide=True)
            async for inventories in offer.inventories():
                report({space: _without_pieces(found) for space, found in inventories.items()})
            await offer.wait_until_unwelcome()  # the pins must last
        raise lease_ended()

    async def fill(self, copies: Sequence[Copy]) -> Sequence[int]:
        raise AssertionError("a local lease offers no piece to copy")

    async def fence(self) -> None:
        """It never writes."""


def _without_pieces(inventory: Inventory) -> Inventory:
    return inventory._replace(holdings=[Holding((), h.growing) for h in inventory.holdings])
