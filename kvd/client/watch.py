"""The stream of a model's blocks that come to a node's tiers, and leave them."""

from collections import deque
from typing import Literal, NamedTuple

import grpc
import numpy as np

from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_Kind = Literal["stored", "removed", "synced", "lost"]
_KINDS: dict[int, _Kind] = {
    pb.Event.STORED: "stored",
    pb.Event.REMOVED: "removed",
    pb.Event.SYNCED: "synced",
    pb.Event.LOST: "lost",
}
TIERS: dict[int, str] = {pb.TIER_UNSPECIFIED: "", pb.POOL: "pool", pb.DISK: "disk"}


class Event(NamedTuple):
    """What happened to some blocks of one group in one tier, or a mark in the stream.

    For each tier, group and key, "stored" and "removed" take turns. The marks have only a cursor:
    "synced" ends the snapshot, and "lost" voids all that was told before it.
    """

    kind: _Kind
    tier: str  # "pool" or "disk"
    group: str
    keys: list[bytes]  # a key of over 32 bytes is told as its SHA-256
    cursor: bytes  # for `Client.watch`, to go on after this event


class Watch:
    """An iterator of events, which waits for the next. It ends only when it is closed.

    It raises `Unavailable` when the daemon goes, and `PoolFull` if that has too many watchers.
    """

    def __init__(self, connection: Connection, request: pb.WatchRequest) -> None:
        self._connection = connection
        self._closed = False
        self._received: deque[pb.Event] = deque()
        self._call = connection.stream("Watch", request)

    def __iter__(self) -> "Watch":
        return self

    def __next__(self) -> Event:
        while not self._closed:
            if not self._received:
                self._receive()
            elif (event := self._received.popleft()).kind in _KINDS and event.tier in TIERS:
                keys = np.frombuffer(event.keys, f"V{event.key_size or 1}").tolist()
                return Event(_KINDS[event.kind], TIERS[event.tier], event.group, keys, event.cursor)
        raise StopIteration

    def close(self) -> None:
        """End the stream. Another thread may call it, to wake the one that waits."""
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self) -> None:
        self._connection.check_usable()
        try:
            self._received.extend(next(self._call).events)
        except grpc.RpcError as error:
            if not self._closed:
                self._connection.check_usable()
                raise self._connection.translate(error) from None
