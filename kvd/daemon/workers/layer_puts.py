"""The short way for a worker that puts the same blocks again and again, a layer at a time.

An ordinary put's books take longer than the copy of one layer. Whatever is unusual goes that way.
"""

import asyncio
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.workers.planning import is_intricate
from kvd.daemon.workers.transfers import Endpoint, Transfers, record
from kvd.geometry.layout import Layout
from kvd.geometry.piece import PIECE_LAYERS, Frame, layers_to_word
from kvd.geometry.plan import Move, Plan, plan_of
from kvd.geometry.region import Region, bits
from kvd.geometry.request import Request
from kvd.protocol import wire
from kvd.store import LayerWrite, first_occurrences

_IDLE_SECONDS = 0.005  # after one or two of these without a put, the blocks are let go
_MOST_ROWS = 256  # of a plan that is kept


class _Layers(NamedTuple):
    frame: Frame
    region: Region
    word: np.uint64
    plan: Plan


class LayerPuts:
    """One attachment's. `Transfers.put` says what a put means."""

    def __init__(self, transfers: Transfers, worker: Endpoint, mover: CpuMover) -> None:
        self._transfers, self._worker, self._mover = transfers, worker, mover
        self._loop = asyncio.get_running_loop()
        frames = transfers.frames_for(worker)
        self._layers_of = lru_cache(128)(partial(_layers_of, worker.layout, frames))
        self._blocks: tuple[np.ndarray, np.ndarray] | None = None  # keys and pages
        self._write: LayerWrite | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._was_used = False
        self._running: tuple[_Layers, Callable[[bool], None], float] | None = None
        self._ended = asyncio.Event()

    def follow(self, keys: np.ndarray, request: Request) -> None:
        """Take the blocks of a put that has just ended well for those of the next ones."""
        self.forget()
        is_whole = request.last_length == self._worker.layout.space.block_tokens
        if is_whole and not self._running and first_occurrences(keys) is None:
            self._blocks = keys, np.ascontiguousarray(request.pages)

    def forget(self) -> None:
        self._blocks = None
        if not self._running:
            self._let_go()

    def start(self, packed_layers: bytes, done: Callable[[bool], None]) -> bool:
        """Put these layers, or return False. `done` is told whether they were stored."""
        if not self._blocks or self._running or len(packed_layers) > 4 * PIECE_LAYERS:
            return False
        layers, (keys, pages) = self._layers_of(packed_layers), self._blocks
        if not layers or not self._mover.suits_crew(layers.plan.size * len(keys)):
            return False
        write = self._write
        if not write or write.frame is not layers.frame:
            self._let_go()
            write = self._write = self._transfers.reopen(layers.frame, keys)
        if not write or not write.claim(layers.region, layers.word):
            self._let_go()
            return False
        self._running, self._was_used = (layers, done, time.perf_counter()), True
        self._mover.crew.put(Move(layers.plan, write.addresses, pages), self._end)
        if not self._timer:
            self._timer = self._loop.call_later(_IDLE_SECONDS, self._check_idle)
        return True

    async def close(self) -> None:
        """Returns once nothing touches the worker's pages."""
        self.forget()
        if self._running:
            self._ended.clear()
            await self._ended.wait()

    def _end(self) -> None:
        assert self._running
        assert self._write
        (layers, done, started), write, worker = self._running, self._write, self._worker
        self._running = None
        self._ended.set()
        is_stored = not worker.has_left()  # it may have used its pages again during the copy
        if is_stored:
            write.commit(layers.word)
        done(is_stored)
        if is_stored:
            record("put", worker, layers.plan.size * len(write.addresses), started)
        if not is_stored or not self._blocks or write.is_whole():
            self._let_go()

    def _check_idle(self) -> None:
        self._timer = None
        if self._running or self._was_used:
            self._was_used = False
            self._timer = self._loop.call_later(_IDLE_SECONDS, self._check_idle)
        else:
            self._let_go()

    def _let_go(self) -> None:
        write, self._write = self._write, None
        if write:
            write.close()


def _layers_of(layout: Layout, frames: tuple[Frame, ...], packed: bytes) -> _Layers | None:
    """None unless they are attached, lie in one frame, and are quick to plan."""
    numbers = wire.unpack_layers(packed)
    if not all(number in layout.views for number in numbers):
        return None
    region = layout.region._replace(layers=bits(numbers))
    if is_intricate(region, layout.pages_per_key):
        return None
    for frame in frames:
        if not region.layers & ~frame.region.layers:
            plan = plan_of(layout, frame, region, True)
            word = np.uint64(layers_to_word(frame.region.layers, region.layers))
            return _Layers(frame, region, word, plan) if 0 < len(plan.rows) <= _MOST_ROWS else None
    return None
