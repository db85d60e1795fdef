"""Requests on their way into the gRPC stream."""

import queue
import threading
from collections.abc import Iterator

from kvd.v1 import kvd_pb2 as pb


class Outbox:
    """The queue of an attachment's requests.

    Puts of further layers of the same pages join one that is still waiting. A message costs the
    two processes more than copying a layer does, so a backlog would only grow.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[pb.TransferRequest | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._last: pb.TransferRequest | None = None

    def add(self, message: pb.TransferRequest) -> int:
        """Queue a request, and return the id of the one that will carry it."""
        with self._lock:
            if self._last is not None and _differ_in_layers(self._last, message):
                self._last.layers.extend(set(message.layers) - set(self._last.layers))
                return self._last.id
            self._last = message
            self._queue.put(message)
            return message.id

    def close(self) -> None:
        self._queue.put(None)

    def __iter__(self) -> Iterator[pb.TransferRequest]:
        while (message := self._queue.get()) is not None:
            with self._lock:
                if message is self._last:
                    self._last = None
            yield message


def _differ_in_layers(a: pb.TransferRequest, b: pb.TransferRequest) -> bool:
    # Gets stay apart: the engine waits for the first layer, and each may miss by itself.
    return (
        a.op == b.op == a.PUT
        and bool(a.layers and b.layers)
        and not (a.more or b.more)
        and a.may_decline == b.may_decline
        and (a.tail, a.pages[:], a.keys[:]) == (b.tail, b.pages[:], b.keys[:])
    )
