"""The store as the rest of the daemon sees it: find blocks, hold them, and remove them."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.shard import Want, Wants
from kvd.store import eviction
from kvd.store.events import Batch, EventKind, EventStream, Listener
from kvd.store.eviction import Use, admission
from kvd.store.holds import Hold
from kvd.store.index import blocks, prefix
from kvd.store.index.index import Index, Run
from kvd.store.index.keys import keys_in
from kvd.store.index.tables import GRANULE
from kvd.store.pool import Pool
from kvd.store.row_watch import RowWatch
from kvd.store.short_gets import ShortGets
from kvd.system import turns

_REMOVAL_SPACES = 4  # in one step: listeners take in the events of each by themselves
_QUESTIONS = Use.LOOKUP, Use.LEASE, Use.PULL


class Usage(NamedTuple):
    """The pool's bytes by state. The four states add up to the capacity."""

    capacity: int
    free: int
    stored: int
    reserved: int
    quarantined: int


class Store:
    """The blocks in a pool. A block is named by its space and packed key, or by its row.

    Rows and runs are good until the next `await`, unless a `Hold` pins them.
    Raises ValueError if the pool's index is damaged.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.capacity = pool.capacity
        self._index = Index(pool)
        self.shares = self._index.shares
        self.short_gets = ShortGets()
        self._events = EventStream(self._index)
        self.watching = RowWatch(self._events).watching
        # It is told the packed keys of each `use`, and with None those of each `expect`. That is
        # in the middle of a request, so it should only note them.
        self.tap: Callable[[Space, np.ndarray, Use | None], None] | None = None
        self.max_rows = len(self._index.tables.names)
        # Blocks that are named here go last. After a change, call `mark_retained`.
        self.retained = self._index.retained

    @property
    def used_rows(self) -> int:
        """Every block's row is below this. It grows up to `max_rows`."""
        return self._index.used_rows

    def listen(self, wake: Callable[[], None]) -> Listener:
        """Follow the store's events from now on.

        `wake` is called when there are new ones. That is in the middle of a put, so it should
        only set a flag or a timer, and must not raise.
        """
        return self._events.listen(wake)

    def blocks_in(self, rows: np.ndarray) -> list[Batch]:
        """The blocks in these rows that have a committed piece, as a scan would tell them."""
        return self._events.blocks_in(rows)

    async def lookup(self, wants: Wants, keys: np.ndarray) -> int:
        """Answer a client's lookup: `prefix_length`, and the blocks found count as used."""
        chain = prefix.Chain(self._index, wants, keys)
        return await turns.in_turns(self._looking_up(chain), chain.is_long)

    async def prefix_length(self, wants: Wants, keys: np.ndarray) -> int:
        """How many keys into a chain the model can resume. Only a long chain takes turns."""
        chain = prefix.Chain(self._index, wants, keys)
        return await turns.in_turns(chain.search(), chain.is_long)

    def find(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """The row of each key, or 0."""
        return self._index.find(space, keys)

    def survey(self, rows: np.ndarray) -> list[Run]:
        """The committed pieces of these blocks, in runs that look alike."""
        return self._index.survey(rows)

    def whole(self, space: Space, rows: np.ndarray, wants: tuple[Want, ...]) -> np.ndarray:
        """For each row, whether its pieces cover all that is wanted."""
        return prefix.whole_blocks(self._index, space, rows, wants)

    def has_whole(self, space: Space, keys: np.ndarray) -> np.ndarray:
        """For each key, whether its block has every shard and layer."""
        return self.whole(space, self.find(space, keys), (Want(space.whole),))

    def begun(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether its block has a slot, committed or not."""
        return self._index.tables.blocks["first"][rows] != 0

    def removed(self, rows: np.ndarray) -> np.ndarray:
        """For each held row, whether it has lost its block since, or never had one."""
        return self._index.tables.names["space"][rows] == 0

    def addresses(self, extents: np.ndarray) -> np.ndarray:
        """Where these slots lie in this process's memory."""
        starts = self._index.tables.extents["start"][extents].astype(np.int64)
        return starts * GRANULE + self.pool.address

    def hold(self, space: Space, rows: np.ndarray) -> Hold:
        """Pin these blocks."""
        blocks.pin(self._index.tables, rows)
        return Hold(self._index, space, rows)

    def hold_or_create(self, space: Space, keys: np.ndarray) -> Hold:
        """Pin a row for each key, an empty one if need be. If rows run out, the hold is shorter."""
        hold = Hold(self._index, space, self._index.pin_or_create(space, keys))
        self._events.announce()
        return hold

    def expect(self, spaces: Iterable[Space], keys: np.ndarray, count: int) -> int:
        """Tell the eviction policy that a request found `count` keys. Returns `use`'s `growth`."""
        if count == len(keys) and not self.tap:
            return 0
        index, space = self._index, max(spaces, key=lambda space: len(space.needed(len(keys))))
        if len(keys) >= eviction.MOST_KEYS:
            start = max(count - 1, 0)
            keys, count = keys[start : start + eviction.MOST_KEYS], count - start
        if self.tap:
            self.tap(space, keys, None)
        if count == len(keys):
            return 0
        account, number = self.shares.number(space.tenant), index.catalog.find(space)
        return eviction.expect(index.tables, index.policy, account, number, keys, count)

    def admitted(self, space: Space, keys: np.ndarray) -> int:
        """How many leading keys to store, of a put that may be declined."""
        index = self._index
        if not (number := index.catalog.find(space)):
            return len(keys)
        retained = self.retained.has(space, keys).nonzero()[0]
        least = int(retained[-1]) + 1 if len(retained) else 0
        return admission.admitted(index.tables, index.policy, number, keys, least)

    def use(self, rows: np.ndarray, kind: Use, growth: int = eviction.UNKNOWN) -> None:
        """Tell the eviction policy that a request touched these blocks, in this order."""
        index = self._index
        eviction.use(index.tables, index.policy, rows, int(kind), growth, time.monotonic_ns())
        index.note_use(rows)
        if self.tap and (number := int(index.tables.names["space"][rows].max(initial=0))):
            self.tap(index.catalog.spaces[number], keys_in(index.tables.names, rows), kind)

    def using(
        self,
        rows_at: Callable[[slice], np.ndarray],
        part: slice,
        kind: Use,
        growth: int = eviction.UNKNOWN,
    ) -> turns.Steps[None]:
        """`use` a part of a chain, in steps. Each shares a block with the next, which links them.

        The policy takes a question's first block for a root, until an earlier step says otherwise.
        It gives a parent to another request's block only while that has no child.
        """
        spans = turns.spans(part.start, part.stop) or [part]
        for span in reversed(spans) if kind in _QUESTIONS else spans:
            self.use(rows_at(slice(max(span.start - 1, part.start), span.stop)), kind, growth)
            yield

    def end_chain(self, holds: Sequence[Hold], kind: Use) -> Awaitable[None]:
        """`use` the blocks of these holds as one chain, and release them, even if nobody waits."""
        rows = np.concatenate([hold.rows for hold in holds])

        def steps() -> turns.Steps[None]:
            yield from self.using(rows.__getitem__, slice(0, len(rows)), kind)
            for hold in reversed(holds):
                yield from hold.releasing()

        return turns.to_the_end(steps(), turns.is_long(len(hold.rows) for hold in holds))

    def parent_keys(self, rows: np.ndarray) -> np.ndarray:
        """The packed key before each block in its chain. It is empty where the pool knows none."""
        return keys_in(self._index.tables.names, eviction.parents(self._index.policy, rows))

    def wait_for_disk(self) -> None:
        """Tell the eviction policy that new blocks need time to be written to a disk."""
        eviction.wait_for_disk(self._index.policy)

    def limit_retention(self, size: int) -> None:
        """Spare retained blocks only while they take at most their tenant's part of these bytes."""
        accounts = self._index.tables.accounts
        accounts["retention_limit"] = size // GRANULE * accounts["part"]

    def mark_retained(self, space: Space, keys: np.ndarray) -> None:
        """Tell the eviction policy that these keys have come into `retained`, or have left it."""
        self._index.mark_retained(space, keys, self.find(space, keys))

    async def remove(self, spaces: Iterable[Space], keys: np.ndarray) -> int:
        """Drop the blocks of these keys, even leased ones. Returns how many there were."""
        count = 0
        for space in spaces:
            for start in range(0, len(keys), turns.STEP):
                rows = self.find(space, keys[start : start + turns.STEP])
                count += self._remove(rows, EventKind.REMOVED)
                await turns.stand_back()
        return count

    async def clear(self, model_name: str | None, tenant: str | None = None) -> int:
        """Drop the blocks of a model and a tenant, where None is any. Returns how many."""
        tables, policy, catalog = self._index.tables, self._index.policy, self._index.catalog
        count, start, used = 0, 1, self.used_rows

        def is_doomed(space: Space | None) -> bool:
            return bool(
                space and model_name in (None, space.model_name) and tenant in (None, space.tenant)
            )

        while start < used:
            numbers = tables.names["space"][start : min(start + turns.STEP, used)]
            present = numbers[np.sort(np.unique(numbers, return_index=True)[1])].tolist()
            doomed = [number for number in present if is_doomed(catalog.spaces.get(number))]
            if len(doomed) > _REMOVAL_SPACES:
                numbers = numbers[: (numbers == doomed[_REMOVAL_SPACES]).argmax()]
            rows = start + np.flatnonzero(np.isin(numbers, doomed[:_REMOVAL_SPACES]))
            count += self._remove(rows, EventKind.CLEARED)
            start += len(numbers)
            await turns.stand_back()
        if model_name is None and tenant is None:
            eviction.unlearn(policy)
        return count

    def usage(self) -> Usage:
        state, quarantined = self._index.state, self._index.quarantined
        capacity, free, stored, reserved = (
            int(state[name]) * GRANULE for name in ("capacity", "free", "stored", "reserved")
        )
        return Usage(capacity, free, stored, reserved - quarantined, quarantined)

    def stored(self) -> dict[Space, tuple[int, int]]:
        """The blocks and bytes of each space that has any."""
        usage, spaces = self._index.tables.usage, self._index.catalog.spaces
        counts = zip(spaces.values(), usage[list(spaces)].tolist(), strict=True)
        return {space: (count, granules * GRANULE) for space, (count, granules) in counts if count}

    @property
    def evictions(self) -> int:
        """How many blocks have been evicted since the start."""
        return int(self._index.state["evictions"])

    @property
    def declined(self) -> int:
        """How many blocks have been declined since the start."""
        return eviction.declined(self._index.policy)

    def evicted_ages(self) -> tuple[list[tuple[str, int]], float]:
        """Seconds from a block's last touch to its eviction: cumulative buckets, and the sum."""
        return eviction.evicted_ages(self._index.policy)

    def _looking_up(self, chain: prefix.Chain) -> turns.Steps[int]:
        count = yield from chain.search()
        growth = self.expect(chain.wants, chain.keys, count)
        for space in chain.wants:
            rows_at = partial(chain.rows_now, space)
            yield from self.using(rows_at, prefix.kept(space, count), Use.LOOKUP, growth)
        return count

    def _remove(self, rows: np.ndarray, kind: EventKind) -> int:
        count = blocks.remove(self._index.tables, self._index.policy, rows, int(kind))
        self._events.announce()
        return count
