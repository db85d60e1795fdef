"""Serves Watch and Locate."""

import asyncio
import collections
import secrets
import struct
from collections.abc import Awaitable, Callable, Collection

import numpy as np
from prometheus_client import Counter, Gauge

from kvd.daemon.tiers import Tiers
from kvd.daemon.watch.follower import STEP_ROWS, Change
from kvd.daemon.watch.journal import Journal
from kvd.errors import PoolFull, Unavailable
from kvd.geometry.limits import at_most
from kvd.geometry.model import OPERATOR, Space, spaces_of
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb

MAX_WATCHERS = 64  # for each tenant
_MAX_LOCATED = 1 << 21  # a reply has a byte for each block in each tier
_CURSOR = struct.Struct("<8sQ")  # this run of the daemon, and a position in its journal
_NOWHERE = b"\0"  # the cursor of events from which a stream cannot go on
_TIERS = {"pool": pb.POOL, "disk": pb.DISK}

_WATCHERS = Gauge("kvd_watchers", "Watch streams that are open.")
_LOSSES = Counter("kvd_watch_losses", "Times that a watcher was told that it lost events.")

_Write = Callable[[pb.WatchReply], Awaitable[None]]


class WatchCalls:
    """Tells what the tiers hold. A stream has one reply in memory, and nothing waits for it."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._journal = Journal(tiers)
        self._run = secrets.token_bytes(8)
        self.watchers: collections.Counter[str] = collections.Counter()  # by tenant
        self._snapshot_turn = asyncio.Lock()
        _WATCHERS.set_function(lambda: sum(list(self.watchers.values())))

    async def watch(self, request: pb.WatchRequest, write: _Write, tenant: str = OPERATOR) -> None:
        """Write a model's events, until the call is cancelled or the daemon stops."""
        spaces = set(spaces_of(await wire.read_model(request.model, tenant)))
        if self.watchers[tenant] >= MAX_WATCHERS:
            raise PoolFull(
                f"this socket has {MAX_WATCHERS} watchers, its limit, and each engine with KV "
                "events is one; close a watch, or run another daemon"
            )
        self.watchers[tenant] += 1
        try:
            cursor = request.cursor
            while True:
                await self._journal.catch_up()
                position = self._position(cursor) if cursor else self._journal.end
                if not cursor and not request.skip_snapshot:
                    position = await self._snapshot(spaces, write)
                if position is not None:
                    await write(_mark(pb.Event.SYNCED, self._cursor(position)))
                    await self._follow(position, spaces, write)
                _LOSSES.inc()
                await write(_mark(pb.Event.LOST, _NOWHERE))
                cursor = b""
        finally:
            self.watchers[tenant] -= 1
            if not self.watchers.total():
                self._journal.rest()

    async def locate(
        self, request: pb.LocateRequest, keys: np.ndarray, tenant: str = OPERATOR
    ) -> pb.LocateReply:
        spaces = spaces_of(await wire.read_model(request.model, tenant))
        at_most(len(keys) * len(spaces), _MAX_LOCATED, "blocks (keys times groups)")
        reply = pb.LocateReply()
        for name, tier in self._tiers.items():
            for space in spaces:
                held = np.zeros(len(keys), np.bool_)
                for start in range(0, len(keys), STEP_ROWS):
                    await asyncio.sleep(0)
                    # Else a block could come and go between two flushes, and only we would see it.
                    self._journal.flush()
                    step = slice(start, start + STEP_ROWS)
                    held[step] = tier.has_whole(space, keys[step])
                reply.places.add(tier=_TIERS[name], group=space.group_name, held=held.tobytes())
        return reply

    def close(self) -> None:
        """End the streams, which would otherwise hold up the daemon's stop."""
        self._journal.close()

    async def _snapshot(self, spaces: Collection[Space], write: _Write) -> int | None:
        """Tell all that is there. Returns the position after it, or None if it fell behind.

        It goes row by row, and meanwhile tells the changes in the rows that it has passed.
        """
        journal, position = self._journal, self._journal.end
        passed = dict.fromkeys(journal.followers, 0)
        for name, follower in journal.followers.items():
            while passed[name] < follower.tier.max_rows:
                # After a loss all take a snapshot at once, and a put must not wait for each.
                async with self._snapshot_turn:
                    await asyncio.sleep(0)
                journal.flush()
                if position < journal.first:
                    return None
                position, read = journal.read(position, spaces)
                changes = [_among(change, passed[change.tier]) for change in read.values()]
                if position == journal.end:
                    changes += follower.told(spaces, passed[name])
                    passed[name] += STEP_ROWS
                    if passed[name] >= follower.tier.used_rows:
                        passed[name] = follower.tier.max_rows  # new rows come as changes
                if events := [_event(change, _NOWHERE) for change in changes if len(change.rows)]:
                    await write(pb.WatchReply(events=events))
        return position

    async def _follow(self, position: int, spaces: Collection[Space], write: _Write) -> None:
        """Tell the changes from `position` on. Returns if it falls behind."""
        journal = self._journal
        while position >= journal.first:
            if journal.closed:
                raise Unavailable("the daemon is stopping; watch again when it is back")
            position, read = journal.read(position, spaces)
            if events := [_event(change, self._cursor(at)) for at, change in read.items()]:
                await write(pb.WatchReply(events=events))
            await journal.wait(position)

    def _cursor(self, position: int) -> bytes:
        return _CURSOR.pack(self._run, position)

    def _position(self, cursor: bytes) -> int | None:
        run, position = _CURSOR.unpack(cursor) if len(cursor) == _CURSOR.size else (b"", 0)
        known = run == self._run and self._journal.first <= position <= self._journal.end
        return position if known else None


def _mark(kind: "pb.Event.Kind", cursor: bytes) -> pb.WatchReply:
    return pb.WatchReply(events=[pb.Event(kind=kind, cursor=cursor)])


def _among(change: Change, rows: int) -> Change:
    """The part of a change that lies in the first `rows` rows."""
    inside = change.rows < rows
    return change._replace(keys=change.keys[inside], rows=change.rows[inside])


def _event(change: Change, cursor: bytes) -> pb.Event:
    return pb.Event(
        kind=pb.Event.STORED if change.stored else pb.Event.REMOVED,
        tier=_TIERS[change.tier],
        group=change.space.group_name,
        keys=change.keys.tobytes(),
        key_size=change.keys.itemsize,
        cursor=cursor,
    )
