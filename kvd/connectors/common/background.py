"""A thread for the calls that wait on the daemon, and the connection that they share."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import kvd
from kvd.connectors.common.logs import log

# Only these threads wait so long. A call that is still open is how a stall is known.
PATIENCE = 3600.0


class BackgroundThread:
    """A thread that runs calls in order. Unlike an executor's, it cannot hold up the exit."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Future, Callable, tuple] | None] = SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, function: Callable, *args: Any) -> Future:
        future: Future = Future()
        self._calls.put((future, function, args))
        return future

    def stop(self) -> None:
        self._calls.put(None)

    def _run(self) -> None:
        while call := self._calls.get():
            future, function, args = call
            try:
                future.set_result(function(*args))
            except Exception as error:
                if not isinstance(error, kvd.Error):
                    log.exception("kvd: unexpected error")
                future.set_exception(error)


class Connection:
    """A client that connects at first use, and again until that works: the engine may be first."""

    def __init__(self, socket: str | None) -> None:
        self._socket = socket
        self._client: kvd.Client | None = None

    def client(self) -> kvd.Client:
        if self._client is None:
            self._client = kvd.connect(self._socket, timeout=PATIENCE)
        return self._client

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
