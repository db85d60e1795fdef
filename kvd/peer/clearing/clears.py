"""Clears of the whole cluster: this node starts them, learns of others', and carries them out.

No node calls another. Each reads the directory's list with a heartbeat, writes back what that has
lost, and does the clears that it has not done. So one that was down catches up when it returns.
"""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from cachetools import TTLCache

from kvd.errors import Error, InvalidRequest, Unavailable
from kvd.fetch.tasks import stop_all
from kvd.geometry import limits
from kvd.peer.clearing.files import StampFiles
from kvd.peer.clearing.stamps import MAX_WAIT, Drop, Scope, Stamps, latest, now
from kvd.peer.directory import board
from kvd.peer.directory.board import Entry, Outcome
from kvd.peer.directory.service import Directory
from kvd.v1 import kvd_pb2 as pb

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS, _LEASE_SECONDS = 2.0, 10
_SURVEY_SECONDS = 0.25
_RETRY_SECONDS = 60.0  # each try empties the pool of the model again
_BRIEF_SECONDS = 1.0  # for which a step may hold up the daemon's start or stop


class Clears:
    """`known` has the clears that this node has heard of, and `done` those that it has finished."""

    def __init__(
        self, directory: Directory, name: str, ttl: int, files: StampFiles, drop: Drop
    ) -> None:
        self._directory = directory
        self._name = name
        self._ttl = max(ttl, _LEASE_SECONDS)
        self._files = files
        self._drop = drop
        self.known: Stamps = {}
        self.done: Stamps = {}
        self._outcomes: TTLCache[Scope, Outcome] = TTLCache(256, MAX_WAIT)
        self._failed: TTLCache[tuple[Scope, int], bool] = TTLCache(4096, _RETRY_SECONDS)
        self._learnt, self._news, self._idle = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, pool_is_empty: bool) -> None:
        """Start to follow the list. What the node has missed is mostly gone when this returns."""
        self.known, self.done = await self._files.load(pool_is_empty)
        try:
            await asyncio.wait_for(self._check_in(), _BRIEF_SECONDS)
        except (Unavailable, asyncio.TimeoutError):
            self._news.set()  # until it has checked in, a clear takes this node for down or too old
        self._tasks = [asyncio.create_task(job) for job in (self._beat(), self._carry_out())]
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._idle.wait(), _BRIEF_SECONDS)

    async def stop(self) -> None:
        await stop_all(self._tasks)
        with suppress(Unavailable, asyncio.TimeoutError):
            await asyncio.wait_for(self._check_in(lease=-1), _BRIEF_SECONDS)

    async def clear(self, scope: Scope, timeout: float) -> list[pb.ClearReply.Node]:
        """Start a clear, and wait until each node that is up has done it, or for `timeout`."""
        if not 0 <= timeout <= MAX_WAIT:
            raise InvalidRequest(f"a clear's timeout is {timeout}; give 0 to {MAX_WAIT:g} seconds")
        limits.at_most(len(scope.model or ""), limits.MAX_NAME, "characters in a model's name")
        try:
            await self._check_in()  # so that the stamp is the highest, whatever the clocks say
        except Unavailable as error:
            raise Unavailable(
                f"nothing was cleared, since {error}; try again when `kvd doctor` reaches it, or "
                "clear each node by itself"
            ) from None
        stamp = max(now(), max(self.known.values(), default=0) + 1)
        self._learn({scope: stamp})
        self._news.set()
        deadline, is_surveyed = time.monotonic() + timeout, False
        nodes: dict[str, Entry] = {}
        while True:
            await asyncio.sleep(_SURVEY_SECONDS)
            with suppress(Unavailable):
                # One that the directory loses meanwhile is still waited for.
                nodes |= await self._directory.ask(partial(board.survey, ttl=self._ttl))
                is_surveyed = True
            nodes[self._name] = Entry(True, dict(self._outcomes))
            states = [_state_of(name, nodes[name], scope, stamp) for name in sorted(nodes)]
            if is_surveyed and all(node.state != node.PENDING for node in states):
                return states
            if time.monotonic() > deadline:
                if is_surveyed:
                    return states
                raise Unavailable(
                    "the directory failed after the clear began, so no other node is known to have "
                    "done it; they will once it is back, so clear again then to see that"
                )

    def _learn(self, stamps: Stamps) -> None:
        if stamps != self.known:
            self.known = latest(self.known, stamps)
        self._learnt.set()

    async def _check_in(self, lease: int = _LEASE_SECONDS) -> None:
        entry = self._name, lease, self._ttl, dict(self._outcomes), self.known
        self._learn(await self._directory.ask(lambda server: board.check_in(server, *entry)))

    async def _beat(self) -> None:
        while True:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._news.wait(), _HEARTBEAT_SECONDS)
            self._news.clear()
            try:
                await self._check_in()
            except Unavailable as error:
                log.debug("the list of clears was not read: %s", error)
                self._learnt.set()

    async def _carry_out(self) -> None:
        while True:
            self._learnt.clear()
            for scope, stamp in self.known.items():
                if stamp > self.done.get(scope, 0) and (scope, stamp) not in self._failed:
                    self._outcomes[scope] = await self._do(scope, stamp)
                    self._news.set()
            self._idle.set()
            await self._learnt.wait()

    async def _do(self, scope: Scope, stamp: int) -> Outcome:
        try:
            counts = await self._drop(scope)
        except Exception as error:
            log.error(
                "the cluster's clear of %s failed here, and will be tried again: %s",
                *(scope, error),
                exc_info=not isinstance(error, Error),
            )
            self._failed[scope, stamp] = True
            return Outcome(stamp, problem=str(error)[:500] or repr(error))
        self.done = latest(self.done, {scope: stamp})
        await self._files.save(self.done)
        log.info("the cluster's clear of %s dropped %d blocks, and %d on disk", scope, *counts)
        return Outcome(stamp, *counts)


def _state_of(name: str, entry: Entry, scope: Scope, stamp: int) -> pb.ClearReply.Node:
    node = pb.ClearReply.Node(name=name)
    if entry.outcomes is None:
        node.state = node.TOO_OLD
    elif (outcome := entry.outcomes.get(scope)) and outcome.stamp >= stamp:
        node.state = node.FAILED if outcome.problem else node.CLEARED
        _, node.blocks, node.disk_blocks, node.problem = outcome
    else:
        node.state = node.PENDING if entry.is_up else node.DOWN
    return node
