"""The thread that talks to the directory.

redis-py blocks for tens of milliseconds when it loads certificates or learns a cluster's slots, so
it gets an event loop of its own. That thread sleeps while it waits, however slow the server is.
"""

import asyncio
import contextlib
import random
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from kvd.peer.directory.server import Server
from kvd.peer.directory.settings import DirectorySettings, endpoint_of

_T = TypeVar("_T")
_CLOSE_SECONDS = 0.5


class IoThread:
    """A thread with its own loop, and its connection to the server, if it has one.

    Call it from the daemon's loop.
    """

    def __init__(self, settings: DirectorySettings) -> None:
        self._settings = settings
        self._loop = asyncio.new_event_loop()
        self._members: list[dict[str, Any]] = []
        self._attempts = 0
        self.server: Server | None = None
        threading.Thread(target=self._serve, name="directory", daemon=True).start()

    async def run(self, work: Coroutine[Any, Any, _T], seconds: float) -> _T:
        """Run `work` on the thread. After `seconds`, cancel it and raise asyncio.TimeoutError."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        return await asyncio.wait_for(asyncio.wrap_future(future), seconds)

    async def connect(self, seconds: float) -> Server:
        self.server = await self.run(self._connect(), seconds)
        return self.server

    async def disconnect(self) -> None:
        server, self.server = self.server, None
        if server:
            with contextlib.suppress(Exception):
                await self.run(server.close(), _CLOSE_SECONDS)

    async def close(self) -> None:
        await self.disconnect()
        with contextlib.suppress(RuntimeError):  # it is closed already
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def _connect(self) -> Server:
        # The password is read each time, so it can be changed under a running daemon.
        endpoint = endpoint_of(self._settings)
        # The server in the URL may be the one that a cluster has lost, so others get a turn.
        self._attempts += 1
        if self._members and self._attempts % 2 == 0:
            endpoint |= random.choice(self._members)
        server = await Server.connect(endpoint)
        self._members, self._attempts = server.members(), 0
        return server

    def _serve(self) -> None:
        self._loop.run_forever()
        if left := asyncio.all_tasks(self._loop):
            for task in left:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(left, timeout=_CLOSE_SECONDS))
        self._loop.close()
