"""The latest changes in all tiers, which all watchers share. Each has only a position in it."""

import asyncio
from collections.abc import Collection

from kvd.daemon.tiers import Tiers
from kvd.daemon.watch.follower import STEP_ROWS, Change, Follower
from kvd.geometry.model import Space
from kvd.store import EventsLost

_BATCH_SECONDS = 0.1  # from an event to its reading, so that many puts share the cost
_FLOOD = 1 << 15  # events: a quarter of the pool's ring, and about 4 ms of work
_CAPACITY = 1 << 19  # in blocks, of 40 bytes each
_CHANGE_BLOCKS = 16  # what a change takes beside its blocks
_MOST_CHANGES = 1 << 13  # so that a trickle of small ones takes 4 MiB, and soon takes no more
_IDLE_SECONDS = 300.0  # for which the last watcher can come back with its cursor


class Journal:
    """Changes, numbered from `first` to `end`. The oldest make room, whoever has yet to read them.

    It follows the tiers from a `catch_up` until some time after a `rest`, and else costs nothing.
    """

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._loop = asyncio.get_running_loop()
        self.followers: dict[str, Follower] = {}
        self._changes: dict[int, Change] = {}
        self._size = 0
        self.first = self.end = 0
        self._timer: asyncio.TimerHandle | None = None
        self._stop_timer: asyncio.TimerHandle | None = None
        self._hurried = False
        self._grown = asyncio.Event()
        self.closed = False

    async def catch_up(self) -> None:
        """Return when every block in the tiers is known, and `end` is the present."""
        if self._stop_timer:
            self._stop_timer.cancel()
        self.followers = self.followers or {
            name: Follower(name, tier, self._wake) for name, tier in self._tiers.items()
        }
        self.flush()
        while follower := next((f for f in self.followers.values() if f.unscanned), None):
            follower.scan()
            await asyncio.sleep(0)
            self.flush()

    def flush(self) -> None:
        """Take in all that has happened. If a tier has lost events, every position becomes old."""
        if self._timer:
            self._timer.cancel()
        self._timer, self._hurried, before = None, False, self.end
        for follower in self.followers.values():
            try:
                for change in follower.read():
                    self._append(change)
            except EventsLost:
                follower.start_again()
                self._void()
        if self.end != before:
            self._announce()

    def read(self, position: int, spaces: Collection[Space]) -> tuple[int, dict[int, Change]]:
        """The next position, and a step's changes in these spaces, by the position after each."""
        changes, size = {}, 0
        while position < self.end and size < STEP_ROWS:
            change = self._changes[position]
            position, size = position + 1, size + _CHANGE_BLOCKS
            if change.space in spaces:
                changes[position] = change
                size += len(change.rows)
        return position, changes

    async def wait(self, position: int) -> None:
        """Return when there is more to read, or the journal is closed."""
        if position == self.end and not self.closed:
            await self._grown.wait()
        else:
            await asyncio.sleep(0)

    def rest(self) -> None:
        """Stop following the tiers, unless a `catch_up` comes in time."""
        self._stop_timer = self._loop.call_later(_IDLE_SECONDS, self._stop)

    def close(self) -> None:
        self.closed = True
        self._announce()

    def _stop(self) -> None:
        for follower in self.followers.values():
            follower.listener.close()
        self.followers = {}
        self._void()

    def _void(self) -> None:
        """Make every position old."""
        self._changes.clear()
        self._size = 0
        self.first = self.end = self.end + 1

    def _append(self, change: Change) -> None:
        self._changes[self.end] = change
        self.end += 1
        self._size += len(change.rows) + _CHANGE_BLOCKS
        while self._size > _CAPACITY or len(self._changes) > _MOST_CHANGES:
            self._size -= len(self._changes.pop(self.first).rows) + _CHANGE_BLOCKS
            self.first += 1

    def _announce(self) -> None:
        self._grown.set()
        self._grown = asyncio.Event()

    def _wake(self) -> None:
        if not self._timer:
            self._timer = self._loop.call_later(_BATCH_SECONDS, self.flush)
        # A flood is read as it comes, so that no flush is long and the tier's ring loses nothing.
        if not self._hurried and any(f.listener.unread >= _FLOOD for f in self.followers.values()):
            self._hurried = True
            self._loop.call_soon(self.flush)
