"""One pull: learn what the sources have, wait for what is to come, and fetch what is lacking."""

import asyncio
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvd.errors import PullFailed, no_room
from kvd.fetch import metrics
from kvd.fetch.availability import Availability, availability_of
from kvd.fetch.fetcher import Fetcher, Round
from kvd.fetch.inventory import take_inventory
from kvd.fetch.pins import Pins
from kvd.fetch.removal import Removal
from kvd.fetch.source import Query, Source, TimedOut
from kvd.fetch.subscription import Subscription
from kvd.fetch.tasks import all_or_none, stop_all
from kvd.geometry.model import Model, Space
from kvd.geometry.shard import Wants, joined
from kvd.store import Store, kept, resumable
from kvd.system import turns


class Pull:
    """Brings a prefix into the pool: enter it, wait for all or some offers, then `fetch`.

    Local sources come first. Of other pieces that give equally much, the first listed is taken.
    Until the pull is left, it pins the blocks that were here and those that it has fetched.
    """

    def __init__(
        self, store: Store, model: Model, wants: Wants, keys: np.ndarray, sources: Sequence[Source]
    ) -> None:
        self._store = store
        self._query = Query(model, list(wants), keys)
        self._wants = {space: joined(wanted) for space, wanted in wants.items()}
        self._keys = keys
        self._changed = asyncio.Event()
        sources = sorted(sources, key=lambda source: not source.is_local)
        self._all = [Subscription(source, self._changed.set) for source in sources]
        self._subscriptions = self._all  # those that it goes on with
        self._may_drop = False
        self._pins = Pins(store)
        self._order = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self.moved: Counter[Source] = Counter()  # bytes

    async def __aenter__(self) -> "Pull":
        self._tasks = [asyncio.ensure_future(s.follow(self._query)) for s in self._all]
        return self

    async def __aexit__(self, *_: Any) -> None:
        # A cancelled task keeps its frames, and so its source's sockets.
        tasks, self._tasks = self._tasks, []
        with self._pins:
            await stop_all(tasks)

    def failure_of(self, source: Source) -> PullFailed | None:
        """Why one of the sources has failed, if it has."""
        return next(s.failure for s in self._all if s.source is source)

    def was_let_down_by(self, source: Source) -> bool:
        """Whether one of the sources has failed, or lost a block that it had offered."""
        return any(s.failure or s.has_lost for s in self._all if s.source is source)

    def leave_out(self, removal: Removal) -> None:
        """Fetch none of these blocks. The store's own removal undoes a round that has begun."""
        for space in self._wants:
            if len(positions := removal.among(space, self._keys)):
                for subscription in self._all:
                    subscription.leave_out(space, positions)

    async def wait_for_all_offers(self) -> None:
        """Wait for every source's first offer. Raises PullFailed if one fails."""
        self._check_sources()
        while not all(s.has_offered for s in self._all):
            await self._next_change()
            self._check_sources()

    async def wait_for_some_offers(self, timeout: float) -> None:
        """Wait for first offers, and go on without each source that is late, or fails later."""
        timer = asyncio.get_running_loop().call_later(timeout, self._give_up_on_silent)
        try:
            while not all(s.has_offered or s.failure for s in self._all):
                await self._next_change()
        finally:
            timer.cancel()
        self._may_drop = True
        self._drop_failed()

    async def fetch(self, fetcher: Fetcher) -> None:
        """Fetch the longest prefix that is to be had.

        Raises PoolFull if only some of it fits, and PullFailed if a source that it needs fails.
        """
        while True:
            try:
                if await self._fetch_as_offered(fetcher):
                    return
            except PullFailed:
                if not (self._may_drop and self._drop_failed() and self._subscriptions):
                    raise

    def _drop_failed(self) -> bool:
        """Go on without the sources that have failed. False if there are none."""
        before, self._subscriptions = self._subscriptions, [s for s in self._all if not s.failure]
        return len(self._subscriptions) < len(before)

    async def _fetch_as_offered(self, fetcher: Fetcher) -> bool:
        """Fetch in rounds. False if a source has lost a block: the prefix must be found anew."""
        count, available = await self._settled()
        for space, availability in available.items():
            if turns.is_long([count]):
                await turns.stand_back()
            # Only a short last block moves a window back.
            short = count and availability.length[count - 1] < space.block_tokens
            start = kept(space, count).start if short else space.needed(count).start
            positions = start + np.flatnonzero(availability.lacking[start:count])
            wants = self._wants[space]
            size = sum(space.bytes_of(want.region) for want in wants)
            at_once, step = fetcher.pace(
                space.tenant, size, [s.source for s in self._subscriptions]
            )
            rounds = deque(positions[at : at + step] for at in range(0, len(positions), step))
            if len(rounds) > 1 and at_once > 1:
                runs = (self._run(fetcher, space, rounds, count) for _ in range(at_once))
                ends = await all_or_none(*runs)
            else:
                ends = [await self._run(fetcher, space, rounds, count)]
            if None in ends:
                return False
            if min(ends) < count:
                raise no_room(min(ends), count)
        return True

    async def _run(
        self, fetcher: Fetcher, space: Space, rounds: deque[np.ndarray], count: int
    ) -> int | None:
        """Take rounds in turn. Returns where room ran out, or `count`; None if a block is lost."""
        while rounds:
            positions = rounds.popleft()
            work = Round(space, self._wants[space], self._keys.take(positions, 0), positions)
            outcome = await fetcher.fetch(work, self._subscriptions, self._pins, self._order)
            if outcome is None:
                rounds.clear()
                return None
            self.moved.update(outcome.moved)
            if outcome.stored < len(work.keys):
                rounds.clear()
                return int(work.positions[outcome.stored])
            await turns.stand_back(len(rounds[0]) if rounds else 0)
        return count

    async def _settled(self) -> tuple[int, dict[Space, Availability]]:
        """The prefix's length, once no block that is still to come could raise it."""
        while True:
            self._changed.clear()
            with Pins(self._store) as pins:
                found = {space: await self._availability(space, pins) for space in self._wants}
                count = resumable({space: a.whole for space, a in found.items()}, len(self._keys))
                hoped = {space: a.whole | a.growing for space, a in found.items()}
                if count == resumable(hoped, len(self._keys)):
                    self._pins.take_over(pins)
                    return count, found
            self._check_sources()
            with metrics.WAITING.labels("blocks").track_inprogress():
                await self._changed.wait()

    async def _availability(self, space: Space, pins: Pins) -> Availability:
        offered = [s.offered[space] for s in self._subscriptions]
        hold = await pins.hold_found(space, self._keys)
        local = await take_inventory(self._store, space, hold.rows)
        return await availability_of(space, self._wants[space], local, offered)

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _check_sources(self) -> None:
        for subscription in self._subscriptions:
            subscription.check()

    def _give_up_on_silent(self) -> None:
        for s in self._all:
            if not (s.has_offered or s.source.is_local):  # that one waits only for the event loop
                s.fail(TimedOut(f"the pull from {s.source.name} failed: it did not answer in time"))
