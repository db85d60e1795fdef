"""Tells a node's daemon what an engine runs and what it has loaded, and knows if it answers."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing
from typing import Any

import grpc

import kvd
from kvd.connectors.common.description import Description
from kvd.connectors.common.logs import log
from kvd.protocol import hits, wire
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

PERIOD = 1.0  # seconds between two reports


class Reporter:
    """Reports on a thread of its own, also while the engine is idle. No method waits.

    `up` says whether the daemon answered the last report within `timeout` seconds, and is None
    before the first. That thread calls `on_change` whenever it changes.
    """

    def __init__(
        self,
        socket: str | None,
        timeout: float,
        model: kvd.Model,
        description: Description,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.up: bool | None = None
        self._socket, self._timeout, self._on_change = socket, timeout, on_change
        self._model, self._description = wire.model_message(model), description
        self._added: deque[hits.Tokens] = deque()
        self._unsent: hits.Tokens = Counter()
        self._has_described = False
        self._logged: set[tuple[str, ...]] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvd-reports", daemon=True)
        self._thread.start()

    def add(self, tokens: hits.Tokens) -> None:
        """Counts what `outcomes` gave. Of an engine's nodes, only one must count a request."""
        if tokens:
            self._added.append(tokens)

    def close(self) -> None:
        """Sends the last counts, unless the daemon takes longer than `timeout`."""
        self._closed.set()
        self._thread.join(self._timeout if self.up else 0)

    def _run(self) -> None:
        with closing(Connection(self._socket, self._timeout)) as connection:
            self._report(connection.stub)
            while not self._closed.wait(PERIOD):
                self._report(connection.stub)
            if self._added:
                self._report(connection.stub)

    def _report(self, stub: Any) -> None:
        self._gather()
        request = pb.ReportRequest(model=self._model, tokens=hits.tokens_message(self._unsent))
        sent = self._unsent.copy()
        try:
            reply = self._call(stub.Report, request)
            self._unsent -= sent
            # Even if another engine has described the model: this one's log needs the answer.
            if not (reply.described and self._has_described):
                self._describe(stub)
                self._has_described = True
        except grpc.RpcError as error:
            if is_old := error.code() == grpc.StatusCode.UNIMPLEMENTED:
                self._unsent.clear()  # or its successor would count them all at once
            self._note(is_old)
        except grpc.FutureCancelledError:
            pass
        else:
            self._note(True)

    def _describe(self, stub: Any) -> None:
        title, parts = self._description
        listed = [pb.Part(name=name, value=value) for name, value in parts.items()]
        request = pb.DescribeRequest(model=self._model, title=title, parts=listed)
        for match in self._call(stub.Describe, request).near_matches:
            # Once, however often the daemon restarts.
            if (which := (match.model, *map(str, match.differences))) not in self._logged:
                self._logged.add(which)
                log.warning("kvd: this engine %s", hits.near_match_text(match))

    def _call(self, method: Any, request: Any) -> Any:
        """It has no deadline: a stalled daemon would count a report that was sent again twice."""
        call = method.future(request)
        while True:
            try:
                return call.result(self._timeout)
            except grpc.FutureTimeoutError:
                self._note(False)
                self._gather()
                if self._closed.is_set():
                    call.cancel()

    def _gather(self) -> None:
        while self._added:
            self._unsent.update(self._added.popleft())

    def _note(self, up: bool) -> None:
        if up != self.up:
            self.up = up
            self._on_change()
