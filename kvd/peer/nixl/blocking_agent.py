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
from kvd.peer.nixl.libfabric import MOST_PEERS
from kvd.peer.nixl.send_buffers import shrink_near_buffers
from kvd.peer.nixl.ucx import bindings

# Seconds that a call may poll for, before another has the thread, and while none wants it.
_SLICE, _SLICE_ALONE = 0.005, 0.025
_NAP = 0.0001
_IN_FLIGHT = 4  # batches of one transfer
_FORGET_AFTER = 300.0  # readers' agents come and go, and nothing tells the source


@dataclass
class RemoteAgent:
    """A reader's NIXL agent, to which this one is connected."""

    name: str
    used_at: float
    reached_at: float = -float("inf")  # when something last arrived there
    transfers: int = 0
    is_tuned: bool = False


class Batches:
    """Rows of (own address, reader's address, bytes), for whichever lane has room next."""

    def __init__(self, batches: Iterator[np.ndarray]) -> None:
        self._batches = batches
        self._lock = threading.Lock()

    def take(self) -> np.ndarray | None:
        with self._lock:
            return next(self._batches, None)


@dataclass
class Transfer:
    """One lane's part of a write."""

    remote: RemoteAgent
    batches: Batches
    receipt: str = ""  # if given, the reader is notified of each batch that has landed
    # Each batch in flight, with its gathering buffer if it has one.
    handles: deque[tuple[int, np.ndarray | None]] = field(default_factory=deque)


class BlockingAgent:
    """One NIXL agent, with its connections and handles. Only its lane's thread may call it."""

    def __init__(self, agent: Any, gatherer: Gatherer | None, is_libfabric: bool = False) -> None:
        self._agent = agent
        self._is_libfabric = is_libfabric
        self._met = 0  # remote agents
        self._nixl = nixl = bindings()
        self._gatherer = gatherer
        if gatherer:
            memory = [(gatherer.memory.ctypes.data, gatherer.memory.nbytes, 0, "")]
            agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, memory))
        self._remotes: dict[bytes, RemoteAgent] = {}
        self._handles: set[int] = set()
        self._greetings: LRUCache[bytes, bool] = LRUCache(4096)
        self._receipts: LRUCache[bytes, int] = LRUCache(4096)  # the bytes that have landed
        self.metadata: bytes = agent.getLocalMD()

    @property
    def is_spent(self) -> bool:
        """Whether it should meet no more agents. Any thread may ask."""
        return self._is_libfabric and self._met >= MOST_PEERS

    def connect(self, metadata: bytes) -> RemoteAgent:
        """The remote agent that has this metadata. NIXL loads it the first time."""
        now = time.monotonic()
        if metadata not in self._remotes:
            for known, remote in list(self._remotes.items()):
                is_idle = not remote.transfers and now - remote.used_at > _FORGET_AFTER
                # LIBFABRIC's handshake is made once, so neither side may forget the other.
                if is_idle and not self._is_libfabric:
                    self._disconnect(self._remotes.pop(known))
            self._met += 1
            self._remotes[metadata] = RemoteAgent(self._agent.loadRemoteMD(metadata).decode(), now)
        self._remotes[metadata].used_at = now
        return self._remotes[metadata]

    def greet(self, metadata: bytes, greeting: str) -> None:
        """Send a greeting to a remote agent, as a NIXL notification."""
        remote = self.connect(metadata)
        try:
            self._agent.genNotif(remote.name, greeting)
        except Exception:
            if remote.transfers or self._is_libfabric:
                raise
            # The network failed while the connection was idle, and may be back.
            self._disconnect(remote)
            self._agent.loadRemoteMD(metadata)
            remote.is_tuned = False
            self._agent.genNotif(remote.name, greeting)

    def was_greeted(self, greeting: str) -> bool:
        """Poll for a greeting, for a moment. True if it has come."""
        for _ in _slice():
            self._read_notifications()
            if self._greetings.pop(greeting.encode(), False):
                return True
            time.sleep(_NAP)
        return False

    def has_landed(self, receipt: str, size: int) -> bool:
        """Poll for notifications of so many bytes, for a moment. True if they have come."""
        for _ in _slice():
            self._read_notifications()
            if self._receipts.get(receipt.encode()) == size:
                return True
            time.sleep(_NAP)
        return False

    def advance(self, transfer: Transfer, is_alone: Callable[[], bool]) -> bool:
        """Post batches and poll them, for a moment. True once all have landed."""
        handles = transfer.handles
        if not transfer.remote.is_tuned:  # only now is it sure to have its socket
            transfer.remote.is_tuned = True
            shrink_near_buffers()
        for _ in _slice(is_alone):
            if len(handles) < _IN_FLIGHT and (batch := transfer.batches.take()) is not None:
                self._post(transfer, batch)
            elif not handles:
                return True
            elif self._agent.getXferStatus(handles[0][0]) == self._nixl.NIXL_SUCCESS:
                self._release(*handles.popleft())
                transfer.remote.reached_at = transfer.remote.used_at = time.monotonic()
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
                transfer.remote.reached_at = time.monotonic()
            self._release(*transfer.handles.popleft())
        return True

    def destroy(self) -> None:
        """Destroy the NIXL agent. After this, nothing reads or writes the pool through it."""
        while self._handles and not self._is_libfabric:
            with suppress(Exception):
                self._agent.releaseXferReq(self._handles.pop())
        self._agent = None  # the only reference
        self._gatherer = None

    def _read_notifications(self) -> None:
        for notifications in self._agent.getNotifs({}).values():
            for text in notifications:
                receipt, _, size = text.partition(b" ")
                if size.isdigit():
                    self._receipts[receipt] = self._receipts.get(receipt, 0) + int(size)
                else:
                    self._greetings[text] = True

    def _post(self, transfer: Transfer, batch: np.ndarray) -> None:
        nixl, lists = self._nixl, []
        batch, buffer = self._gatherer.gather(batch) if self._gatherer else (batch, None)
        for side in (0, 1):
            descriptors = np.zeros((len(batch), 3), np.uint64)
            descriptors[:, 0], descriptors[:, 1] = batch[:, side], batch[:, 2]
            lists.append(nixl.nixlXferDList(nixl.DRAM_SEG, descriptors))
        notice = transfer.receipt and f"{transfer.receipt} {batch[:, 2].sum()}"
        try:
            # This refuses an address outside the memory that either side has registered.
            handle = self._agent.createXferReq(
                nixl.NIXL_WRITE, *lists, transfer.remote.name, notice
            )
        except Exception:
            self._give_back(buffer)
            raise
        self._handles.add(handle)
        transfer.handles.append((handle, buffer))
        self._agent.postXferReq(handle, notice)

    def _release(self, handle: int, buffer: np.ndarray | None) -> None:
        self._handles.remove(handle)
        self._agent.releaseXferReq(handle)
        self._give_back(buffer)

    def _give_back(self, buffer: np.ndarray | None) -> None:
        if self._gatherer and buffer is not None:
            self._gatherer.give_back(buffer)

    def _disconnect(self, remote: RemoteAgent) -> None:
        with suppress(Exception):  # NIXL drops a failed peer by itself
            self._agent.invalidateRemoteMD(remote.name)


def _slice(is_alone: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Yield for as long as one call may keep the thread."""
    started = time.monotonic()
    yield
    while time.monotonic() - started < (_SLICE_ALONE if is_alone() else _SLICE):
        yield
