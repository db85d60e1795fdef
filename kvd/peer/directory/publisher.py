"""Sends a tier's changes to the directory, in batches, one at a time."""

import asyncio
import math
import time

import numpy as np

from kvd.peer.directory import metrics
from kvd.peer.directory.hints import Changes, Member, joined
from kvd.peer.directory.io_thread import IoThread
from kvd.peer.directory.ledger import WINDOW, Ledger
from kvd.peer.directory.server import Server
from kvd.peer.directory.tier import Tier

_LEASE_SECONDS = 10  # a node that is silent for longer is not offered to readers
_PAUSE_SECONDS = 0.05  # between batches, in which the ranks and layers of a put gather
_CLUSTER_PAUSE_SECONDS = 0.2  # there, even a small batch costs a call in most partitions
_FOLLOW_SECONDS = 0.005  # from an event to its reading, however slow the server is
_STEP_ROWS = 256  # between two turns of the event loop
_BATCH_STEPS = 8
# A batch that takes longer met a crowded server: after a wipe, all nodes fill it at once.
_SLOW_SECONDS = 0.25


class Publisher:
    """Keeps a tier's hints in step with its blocks. It sets `work` when it has some to send."""

    def __init__(self, tier: Tier, address: str, ttl: int, work: asyncio.Event) -> None:
        self._ledger = Ledger(tier, self._wake)
        self._timer: asyncio.TimerHandle | None = None
        self._ttl = ttl
        self._work = work
        self._unsent: Changes | None = None
        self._steps = _BATCH_STEPS
        self._ticked = time.monotonic()
        self.member = Member(address, math.ceil(min(_LEASE_SECONDS, ttl)), ttl)

    @property
    def backlog(self) -> int:
        """About how many blocks wait to be published."""
        return self._ledger.backlog

    async def send(self, io: IoThread, server: Server, heartbeat: bool, seconds: float) -> float:
        """Send one batch, and return the seconds to wait. If it fails, the next call repeats it."""
        if heartbeat:
            before, self._ticked = self._ticked, time.monotonic()
            self._ledger.tick((self._ticked - before) / (self._ttl / 2))
        if self._unsent is None:
            self._unsent = await self._gather()
        else:
            self._work.set()
        batch = self._unsent
        if not heartbeat and not len(batch.names):
            self._unsent = None
            return _PAUSE_SECONDS
        started, steps = time.monotonic(), self._steps
        await io.run(self.member.publish(server, batch, heartbeat), seconds)
        slow = time.monotonic() - started > _SLOW_SECONDS
        self._unsent, self._steps = None, 1 if slow else min(2 * steps, _BATCH_STEPS)
        added = int(batch.records["add"].sum())
        metrics.HINTS.labels("add").inc(added)
        metrics.HINTS.labels("withdraw").inc(len(batch.names) - added)
        if lost := [self.member.lost.popleft() for _ in range(len(self.member.lost))]:
            await self._refill(np.isin(np.arange(server.partitions), lost))
        thin = server.partitions > 1 and 0 < len(batch.names) < _STEP_ROWS * steps
        return _CLUSTER_PAUSE_SECONDS if thin else _PAUSE_SECONDS

    def close(self) -> None:
        """Stop listening to the tier."""
        self._ledger.close()
        if self._timer:
            self._timer.cancel()

    def _wake(self) -> None:
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_FOLLOW_SECONDS, self._follow)

    def _follow(self) -> None:
        more = self._ledger.follow()
        self._timer = asyncio.get_running_loop().call_later(0, self._follow) if more else None
        self._work.set()

    async def _gather(self) -> Changes:
        steps: list[Changes] = []
        while (step := self._ledger.take(_STEP_ROWS)) is not None:
            steps.append(step)
            if len(steps) == self._steps:
                self._work.set()
                break
            await asyncio.sleep(0)
        return joined(steps)

    async def _refill(self, partitions: np.ndarray) -> None:
        metrics.REFILLS.inc()
        self._steps = 1
        for start in range(0, self._ledger.used, WINDOW):
            self._ledger.lost(start, partitions)
            await asyncio.sleep(0)
        self._work.set()
