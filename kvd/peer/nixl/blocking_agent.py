"""One NIXL agent's blocking calls. They all run on one thread, which is not the event loop's."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cachetools import LRUCache

from kvd.peer.nixl.gather import Gatherer
from kvd.peer.nixl.send_buffers import shrink_near_buffers
from kvd.peer.nixl.ucx import bindings

# Seconds that a call may poll for, before another has the thread, and while none wants it.
_SLICE, _SLICE_ALONE = 0.005, 0.025
_NAP = 0.0001
_IN_FLIGHT = 4  # batches of one transfer
_FORGET_AFTER = 300.0  # readers' agents come and go, and nothing tells the source


@dataclass
class Link:
    """A connection to a reader's agent."""

    name: str
    used: float
    proven: float = -float("inf")  # when something last arrived through it
    transfers: int = 0
    is_tuned: bool = False


class Batches:
    """Rows of (own address, reader's address, bytes), for whichever engine has room next."""

    def __init__(self, batches: Iterator[np.ndarray]) -> None:
        self._batches = batches
        self._lock = threading.Lock()

    def take(self) -> np.ndarray | None:
        with self._lock:
            return next(self._batches, None)


@dataclass
class Transfer:
    link: Link
    batches: Batches
    # Each batch in flight, with its gathering buffer if it has one.
    handles: deque[tuple[int, np.ndarray | None]] = field(default_factory=deque)


class Engine:
    def __init__(self, agent: Any, gatherer: Gatherer | None) -> None:
        self._agent = agent
        self._nixl = nixl = bindings()
        self._gatherer = gatherer
        if gatherer:
            memory = [(gatherer.memory.ctypes.data, gatherer.memory.nbytes, 0, "")]
            agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, memory))
        self._links: dict[bytes, Link] = {}
        self._handles: set[int] = set()
        self._greetings: LRUCache[bytes, bool] = LRUCache(4096)
        self.metadata: bytes = agent.getLocalMD()

    def link(self, metadata: bytes) -> Link:
        now = time.monotonic()
        if metadata not in self._links:
            for known, link in list(self._links.items()):
                if not link.transfers and now - link.used > _FORGET_AFTER:
                    self._disconnect(self._links.pop(known))
            self._links[metadata] = Link(self._agent.loadRemoteMD(metadata).decode(), now)
        self._links[metadata].used = now
        return self._links[metadata]

    def greet(self, metadata: bytes, words: str) -> None:
        link = self.link(metadata)
        try:
            self._agent.genNotif(link.name, words)
        except Exception:
            if link.transfers:
                raise
            # The network failed while the link was idle, and may be back.
            self._disconnect(link)
            self._agent.loadRemoteMD(metadata)
            link.is_tuned = False
            self._agent.genNotif(link.name, words)

    def was_greeted(self, words: str) -> bool:
        for _ in _slice():
            for notifications in self._agent.getNotifs({}).values():
                self._greetings.update(dict.fromkeys(notifications, True))
            if self._greetings.pop(words.encode(), False):
                return True
            time.sleep(_NAP)
        return False

    def advance(self, transfer: Transfer, is_alone: Callable[[], bool]) -> bool:
        """Post batches and poll them, for a moment. True once all have landed."""
        handles = transfer.handles
        if not transfer.link.is_tuned:  # only now is it sure to have its socket
            transfer.link.is_tuned = True
            shrink_near_buffers()
        for _ in _slice(is_alone):
            if len(handles) < _IN_FLIGHT and (batch := transfer.batches.take()) is not None:
                self._post(transfer, batch)
            elif not handles:
                return True
            elif self._agent.getXferStatus(handles[0][0]) == self._nixl.NIXL_SUCCESS:
                self._release(*handles.popleft())
                transfer.link.proven = transfer.link.used = time.monotonic()
            else:
                time.sleep(_NAP)
        return False

    def wind_down(self, transfer: Transfer) -> bool:
        """Post no more. True once each batch has landed, or has lost its connection."""
        # NIXL forgets a peer at the first handle that reports its loss, so the rest find none.
        lost = self._nixl.nixlRemoteDisconnectError, self._nixl.nixlNotFoundError
        while transfer.handles:
            with suppress(*lost):
                if self._agent.getXferStatus(transfer.handles[0][0]) != self._nixl.NIXL_SUCCESS:
                    return False
                # Others to this reader queue behind these batches, and must not time out.
                transfer.link.proven = time.monotonic()
            self._release(*transfer.handles.popleft())
        return True

    def destroy(self) -> None:
        """After this, nothing reads or writes the pool through the agent."""
        while self._handles:
            with suppress(Exception):
                self._agent.releaseXferReq(self._handles.pop())
        self._agent = None  # the only reference
        self._gatherer = None

    def _post(self, transfer: Transfer, batch: np.ndarray) -> None:
        nixl, lists = self._nixl, []
        batch, buffer = self._gatherer.gather(batch) if self._gatherer else (batch, None)
        for side in (0, 1):
            descriptors = np.zeros((len(batch), 3), np.uint64)
            descriptors[:, 0], descriptors[:, 1] = batch[:, side], batch[:, 2]
            lists.append(nixl.nixlXferDList(nixl.DRAM_SEG, descriptors))
        try:
            # This refuses an address outside the memory that either side has registered.
            handle = self._agent.createXferReq(nixl.NIXL_WRITE, *lists, transfer.link.name)
        except Exception:
            self._give_back(buffer)
            raise
        self._handles.add(handle)
        transfer.handles.append((handle, buffer))
        self._agent.postXferReq(handle)

    def _release(self, handle: int, buffer: np.ndarray | None) -> None:
        self._handles.remove(handle)
        self._agent.releaseXferReq(handle)
        self._give_back(buffer)

    def _give_back(self, buffer: np.ndarray | None) -> None:
        if self._gatherer and buffer is not None:
            self._gatherer.give_back(buffer)

    def _disconnect(self, link: Link) -> None:
        with suppress(Exception):  # NIXL drops a failed peer by itself
            self._agent.invalidateRemoteMD(link.name)


def _slice(is_alone: Callable[[], bool] = lambda: False) -> Iterator[None]:
    started = time.monotonic()
    yield
    while time.monotonic() - started < (_SLICE_ALONE if is_alone() else _SLICE):
        yield
