"""A thread for the calls that wait on the daemon, and the connection that they share."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import kvd
from kvd.connectors.vllm.settings import log

# Only these threads wait so long. A call that is still open is how a stall is known.
PATIENCE = 3600.0


class Background:
    """Runs calls in order. Unlike an executor's, its thread cannot hold up the process's exit."""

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
    """Connects at first use, and again until that has worked: the engine may start first."""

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


class Trouble:
    """Logs when something begins to fail and when it works again, not each time in between."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._last: type | None = None

    def note(self, error: BaseException | None) -> None:
        kind = type(error) if error else None
        if kind is not self._last:
            self._last = kind
            if error:
                log.warning("kvd: %s fail, and requests go on without them: %s", self._what, error)
            else:
                log.info("kvd: %s work again", self._what)
