"""What a reader without a ticket may have beyond the pool: blocks that are staged for it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from kvd.fetch.inventory import Holding, Inventories, Inventory, common_runs
from kvd.fetch.source import Query
from kvd.fetch.staging import Staging
from kvd.fetch.subscription import Subscription
from kvd.geometry.model import Space
from kvd.geometry.piece import Frame, Piece, Shape, is_whole
from kvd.geometry.shard import Want
from kvd.peer.nixl.descriptors import SlotCopy
from kvd.store import Write

# Sends copies. After a failure it calls the second argument, to keep their slots from reuse.
Send = Callable[[list[SlotCopy], Callable[[], ExitStack]], Awaitable[None]]


class StagedCopy(NamedTuple):
    """Part of a piece that is not in the pool, and the reader's slots for it."""

    piece: Piece
    target: Frame
    positions: np.ndarray  # among the query's keys
    slots: np.ndarray


class StagedOffer:
    """One reader's view of the local source. Without one, it offers nothing."""

    def __init__(self, staging: Staging | None, query: Query) -> None:
        self._staging = staging
        self._query = query
        self._subscription: Subscription | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator["StagedOffer"]:
        async with AsyncExitStack() as stack:
            if self._staging:
                subscribe = self._staging.subscribe(self._query)
                self._subscription = await stack.enter_async_context(subscribe)
            yield self

    def leaving_room(
        self, rows: dict[Space, np.ndarray], most: int
    ) -> dict[Space, np.ndarray] | None:
        """Fewer of the pool's rows, if pinning over `most` bytes would leave no room for staging.

        The blocks that it leaves out are whole in the source, and are staged as well.
        """
        if not self._subscription:
            return None
        offered = self._subscription.offered
        sizes = sum((found != 0) * space.bytes_of(space.whole) for space, found in rows.items())
        past = np.cumsum(sizes) > most
        if not (past.any() and any((offered[s].begun & (rows[s] == 0)).any() for s in rows)):
            return None
        return {s: found * ~(past & _whole(s, offered[s])) for s, found in rows.items()}

    async def added_to(self, pool: Inventories) -> Inventories:
        """The pool's offer, with the source's pieces of each block that is not whole there."""
        if not self._subscription:
            return pool
        offered = self._subscription.offered
        return {space: await _joined(space, own, offered[space]) for space, own in pool.items()}

    def shapes(self, space: Space, positions: np.ndarray) -> list[tuple[Shape, np.ndarray]]:
        """Each shape that the source has among these keys, and a mask of those that have it."""
        if not self._subscription:
            return [((), np.ones(len(positions), np.bool_))]
        holdings, kinds = self._subscription.offered[space]
        kinds = kinds[positions]
        return [(holdings[kind].shape, kinds == kind) for kind in np.unique(kinds).tolist()]

    async def send(self, copies: Sequence[StagedCopy], send: Send) -> None:
        """Read and send them, a round at a time."""
        staging, subscription = self._staging, self._subscription
        assert staging and subscription, "nothing else offers a piece to stage"
        async with staging.turns:
            for piece, target, positions, slots in copies:
                frame = piece.frame.narrowed(target.region)
                step = max(staging.round_bytes(frame.space.tenant) // frame.size, 1)
                for start in range(0, len(positions), step):
                    some = positions[start : start + step]
                    keys = self._query.keys[some]
                    async with staging.stage(subscription, piece, frame, keys, some) as staged:
                        addresses = np.column_stack([staged.addresses, slots[start : start + step]])
                        copy = SlotCopy(frame, target, piece.length, addresses)
                        await send([copy], partial(_quarantined, staged.write))


def _quarantined(write: Write) -> ExitStack:
    held = ExitStack()
    held.callback(write.quarantine().lift)
    return held


def _whole(space: Space, inventory: Inventory) -> np.ndarray:
    wants = (Want(space.whole),)
    return np.array([is_whole(space, h.shape, wants) for h in inventory.holdings])[inventory.kinds]


async def _joined(space: Space, pool: Inventory, source: Inventory) -> Inventory:
    numbers = {Holding(): 0}
    kinds = np.zeros(len(pool.kinds), np.uint32)
    async for keys, (here, there) in common_runs([pool, source]):
        shape = here.shape
        if not is_whole(space, shape, (Want(space.whole),)):
            shape += tuple(piece for piece in there.shape if piece not in shape)
        kinds[keys] = numbers.setdefault(Holding(shape), len(numbers))
    return Inventory(list(numbers), kinds)
