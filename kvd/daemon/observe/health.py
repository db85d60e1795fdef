"""Notices a stuck event loop, copy or CUDA close, and tells the probes and systemd's watchdog."""

import asyncio
import faulthandler
import logging
import math
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from grpc_health.v1 import health, health_pb2

from kvd.daemon.observe import metrics
from kvd.system import systemd

log = logging.getLogger(__name__)

SERVICE = "kvd.v1.Kvd"
_BEAT_SECONDS = 0.25
_STALLS_TO_EXIT = 6
_Status = health_pb2.HealthCheckResponse


def exit_in(seconds: float) -> None:
    """Dump every stack and end the process then, unless called again. It needs no GIL to do so."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)


class _Servicer(health.aio.HealthServicer):
    async def Watch(self, request: Any, context: Any) -> None:
        """grpcio's writes under a lock, so a client that did not read would stop the heartbeat."""
        statuses: asyncio.Queue[Any] = asyncio.Queue()
        watching = asyncio.create_task(super().Watch(request, SimpleNamespace(write=statuses.put)))
        try:
            while True:
                await context.write(await statuses.get())
        finally:
            watching.cancel()


class Health:
    """The daemon's health, kept up by a heartbeat on the event loop."""

    def __init__(self, stall_timeout: float) -> None:
        self.servicer = _Servicer()
        self._timeout = stall_timeout
        self._phase: str | None = "starting"
        self._last_beat = 0.0
        self._stuck_for: Callable[[], float] = lambda: 0.0
        self._beating: asyncio.Task[None] | None = None

    def problem(self) -> str | None:
        """Why the daemon is not healthy. Any thread may ask."""
        if self._phase:
            return self._phase
        if (silence := time.monotonic() - self._last_beat) > self._timeout:
            return f"the event loop has been stuck for {silence:.1f} s"
        if (stall := self._stuck_for()) > self._timeout:
            return f"a CUDA close or a copy has been stuck for {stall:.1f} s"
        return None

    async def start(self, stuck_for: Callable[[], float]) -> None:
        await self._publish(True)
        self._stuck_for, self._last_beat, self._phase = stuck_for, time.monotonic(), None
        self._beating = asyncio.create_task(self._beat())

    async def stop(self) -> None:
        self._phase = "stopping"
        if self._beating:
            self._beating.cancel()
        await self.servicer.enter_graceful_shutdown()

    async def _beat(self) -> None:
        watchdog = systemd.watchdog_seconds()
        period = min(_BEAT_SECONDS, self._timeout / 4, (watchdog or math.inf) / 4)
        healthy, fed = True, -math.inf
        while True:
            now = self._last_beat = time.monotonic()
            problem = self.problem()
            if healthy == bool(problem):
                healthy = not problem
                log.log(logging.INFO if healthy else logging.ERROR, problem or "healthy again")
                systemd.send(f"STATUS={problem or 'serving'}", timeout=0)
                await self._publish(healthy)
            if healthy and now - fed > min(self._timeout, watchdog or math.inf) / 5:
                fed = now
                # Workers wait for their pages until the daemon answers or dies, systemd or not.
                exit_in(_STALLS_TO_EXIT * self._timeout)
                if watchdog:
                    systemd.send("WATCHDOG=1", timeout=0)
            await asyncio.sleep(period)
            metrics.LOOP_LAG.observe(max(time.monotonic() - now - period, 0))

    async def _publish(self, healthy: bool) -> None:
        for name in ("", SERVICE):
            await self.servicer.set(name, _Status.SERVING if healthy else _Status.NOT_SERVING)
