"""The directory as the rest of the daemon sees it."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

import numpy as np
from redis.exceptions import AuthenticationError

from kvd.errors import InvalidRequest, Unavailable
from kvd.geometry.model import Space
from kvd.peer.directory import metrics
from kvd.peer.directory.hints import ping
from kvd.peer.directory.io_thread import IoThread
from kvd.peer.directory.publisher import Publisher
from kvd.peer.directory.search import search
from kvd.peer.directory.server import Server
from kvd.peer.directory.settings import DirectorySettings, endpoint_of, redacted
from kvd.peer.directory.tier import PoolTier, Tier
from kvd.store import Store, resumable

log = logging.getLogger(__name__)

_T = TypeVar("_T")

_HEARTBEAT_SECONDS = 2.0
_RETRY_SECONDS = (0.1, 2.0)  # the first wait after a failure, and the longest
# Nobody waits for a batch, and giving up on one that a busy server still runs doubles its work.
_PATIENCE_SECONDS = 5.0
_BRIEF_SECONDS = 0.5  # for which the directory may hold up the daemon's start or stop
_LOOKUPS_AT_ONCE = 16


class Directory:
    """Publishes this node's blocks, and locates those of others.

    `address` is where other nodes reach this one. If it is empty, this node only reads.
    The pool and a further `tier` each publish as a member of their own, at that one address. So a
    block stays listed until it has left both, and readers need know nothing of tiers.
    """

    def __init__(
        self, settings: DirectorySettings, store: Store, address: str, tier: Tier | None = None
    ) -> None:
        endpoint_of(settings)  # a bad setting stops the daemon, unlike a directory that is down
        self._settings = settings
        self._address = address
        self._name = redacted(settings.directory)
        self._io = IoThread(settings)
        self._work = asyncio.Event()
        self._tried = asyncio.Event()
        self._turns = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._up = False
        self._last_error = ""
        self._task: asyncio.Task[None] | None = None
        tiers = [PoolTier(store), *([tier] if tier else [])] if address else []
        ttl = settings.directory_ttl
        self._publishers = [Publisher(one, address, ttl, self._work) for one in tiers]
        metrics.BACKLOG.set_function(lambda: sum(p.backlog for p in self._publishers))

    @property
    def is_up(self) -> bool:
        return self._up

    async def start(self) -> None:
        """Start to connect and publish. It returns soon, even if the server is down."""
        self._task = asyncio.create_task(self._run())
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._tried.wait(), _BRIEF_SECONDS)

    async def stop(self) -> None:
        """Take this node off the rosters, so that readers do not try it."""
        while self._task and not self._task.done():
            self._task.cancel()  # again if need be: before Python 3.12, wait_for can swallow one
            await asyncio.wait([self._task], timeout=0.05)
        for publisher in self._publishers:
            if self._up and (server := self._io.server):
                with contextlib.suppress(Exception):
                    await self._io.run(publisher.member.leave(server), _BRIEF_SECONDS)
            publisher.close()
        self._up = False
        await self._io.close()

    async def locate(
        self,
        keys: np.ndarray,
        complete: Mapping[Space, np.ndarray],
        begun: Mapping[Space, np.ndarray],
    ) -> list[str]:
        """Addresses of other nodes that may lengthen this node's prefix of a chain, best first.

        This node has all that it wants of the `complete` blocks, and some of the `begun` ones.
        It never raises, and takes at most `directory_timeout`.
        """
        if resumable(complete, len(keys)) == len(keys):
            return []
        server = self._io.server
        if not (self._up and server):
            metrics.LOOKUPS.labels("skipped").inc()
            return []

        async def in_turn() -> list[str]:
            async with self._turns:
                return await search(server, keys, complete, begun, self._address)

        started = time.monotonic()
        try:
            sources = await self._io.run(in_turn(), self._settings.directory_timeout)
        except Exception as error:
            metrics.LOOKUPS.labels("failed").inc()
            if self._up:
                self._failed(error)
                self._work.set()
            return []
        metrics.LOOKUP_SECONDS.observe(time.monotonic() - started)
        metrics.LOOKUPS.labels("found" if sources else "none").inc()
        return sources

    async def ask(self, work: Callable[[Server], Coroutine[Any, Any, _T]]) -> _T:
        """Do other work on the server. Raises Unavailable if it fails, and hints go on."""
        if not (self._up and (server := self._io.server)):
            raise Unavailable(f"the directory at {self._name} is down")
        try:
            return await self._io.run(work(server), _PATIENCE_SECONDS)
        except Exception as error:
            raise Unavailable(f"the directory at {self._name} failed ({explain(error)})") from None

    async def _run(self) -> None:
        """Publish, send heartbeats, and connect again after a failure."""
        period = min(_HEARTBEAT_SECONDS, self._settings.directory_ttl / 8)
        due, retry = 0.0, _RETRY_SECONDS[0]
        while True:
            started = time.monotonic()
            if heartbeat := started >= due or not self._up:
                due = started + period
            self._work.clear()
            try:
                pause = await self._exchange(heartbeat)
            except Exception as error:
                self._failed(error)
                await self._io.disconnect()
                await asyncio.sleep(retry * random.uniform(0.5, 1))
                retry = min(2 * retry, _RETRY_SECONDS[1])
                continue
            retry = _RETRY_SECONDS[0]
            # A slow directory gets fewer batches: a thousand nodes may be filling it at once.
            await asyncio.sleep(min(max(pause, 2 * (time.monotonic() - started)), period))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._work.wait(), due - time.monotonic())

    async def _exchange(self, heartbeat: bool) -> float:
        """Send one batch or ping. Returns the seconds to wait before the next."""
        io, seconds = self._io, _PATIENCE_SECONDS + self._settings.directory_timeout
        server = io.server or await io.connect(seconds)
        pause = 0.0
        for publisher in self._publishers:
            pause = max(pause, await publisher.send(io, server, heartbeat, seconds))
        if heartbeat and not self._publishers:
            await io.run(ping(server), seconds)
        if heartbeat and not self._up:
            log.info("using the directory at %s", self._name)
            self._up, self._last_error = True, ""
            metrics.UP.set(1)
            self._tried.set()
        return pause

    def _failed(self, error: Exception) -> None:
        """Mark the directory as down: lookups leave it alone until a heartbeat gets through."""
        self._up = False
        metrics.UP.set(0)
        self._tried.set()
        if type(error).__name__ != self._last_error:
            self._last_error = type(error).__name__
            log.warning(
                "no hits from other nodes until the directory at %s works: %s",
                self._name,
                explain(error),
            )


def explain(error: Exception) -> str:
    """Why a call to the directory failed, in words that hold no password."""
    if isinstance(error, InvalidRequest):
        return str(error)
    if isinstance(error, asyncio.TimeoutError):
        return "it did not answer in time; check its load, or raise directory_timeout"
    if isinstance(error, AuthenticationError):
        return "it refused the user or the password; check the URL and directory_password_file"
    # A server that does not know AUTH quotes the password back.
    return f"{type(error).__name__}: {str(error).partition(', with args')[0][:300]!r}"
