"""Puts and gets: from keys and pages to moves, and the books around them."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kvd.copy import Mover
from kvd.daemon.observe import metrics
from kvd.daemon.workers import planning
from kvd.errors import Miss, PoolFull, Unavailable, missing, no_room
from kvd.geometry.layout import Layout
from kvd.geometry.piece import Frame, Shape, cover, cut
from kvd.geometry.plan import Move, cpu_get_plan, plan_of
from kvd.geometry.request import Request
from kvd.geometry.slots import frames_for
from kvd.store import Hold, LayerWrite, Run, Slots, Store, Use, Write, Writers, first_occurrences
from kvd.system import turns

LEFT = "the worker detached during the put; attach again"


class Endpoint(NamedTuple):
    """The worker's side of a copy."""

    layout: Layout
    mover: Mover
    path: str
    numa_node: int | None = None  # its GPU's
    has_left: Callable[[], bool] = lambda: False


class Transfers:
    """With `chain`, a request is one part of a longer one: its blocks stay held in that list."""

    def __init__(self, store: Store, writers: Writers, host_layout: str) -> None:
        self._store = store
        self._writers = writers
        self._host_layout = host_layout

    async def run(
        self,
        worker: Endpoint,
        keys: np.ndarray,
        request: Request,
        to_pool: bool,
        chain: list[Hold] | None,
        may_decline: bool = False,
    ) -> None:
        """Put or get. A long request goes in parts, between which the event loop serves others."""
        if planning.is_intricate(request.want.region, worker.layout.pages_per_key):
            await self._plan(worker, keys, request, to_pool)
        put = self.save if may_decline else self.put
        copy, total = put if to_pool else self.get, len(keys)
        if len(spans := turns.spans(0, total)) <= 1:
            return await copy(worker, keys, request, chain)
        held = [] if chain is None else chain
        try:
            for span in spans:
                start, full = span.start, worker.layout.space.block_tokens
                length = full if span.stop < total else request.last_length
                part = Request(request.want, request.pages[span], length)
                await copy(worker, keys[span], part, held)
                await turns.stand_back()
        except Miss as miss:
            raise missing(start + miss.loaded, total) from None
        except PoolFull as error:
            if not start + error.stored:
                raise
            raise no_room(start + error.stored, total) from None
        finally:
            if chain is None:
                await self.end_chain(held, to_pool)

    async def save(
        self, worker: Endpoint, keys: np.ndarray, request: Request, chain: list[Hold] | None = None
    ) -> None:
        """Put the leading keys that the pool admits."""
        space = worker.layout.space
        if (count := self._store.admitted(space, keys)) < len(keys):
            request = Request(request.want, request.pages[:count], space.block_tokens)
        if count:
            await self.put(worker, keys[:count], request, chain)

    async def put(
        self, worker: Endpoint, keys: np.ndarray, request: Request, chain: list[Hold] | None = None
    ) -> None:
        started, layout, total = time.perf_counter(), worker.layout, len(keys)
        first = first_occurrences(keys)
        if first is not None:
            length = request.last_length if first[-1] == total - 1 else layout.space.block_tokens
            keys, request = keys[first], Request(request.want, request.pages[first], length)
        async with self._writers.write(layout.space, keys, [request.want.region]) as write:
            if chain is None:
                self._store.use(write.hold.rows, Use.PUT)
            async with self._writers.turn(write):
                slots = await self._reserve(write, worker, request, len(keys))
            moves = list(self._put_moves(layout, request, slots))
            if chain is not None:
                await self._add_to_chain(chain, write.hold, True)
            await worker.mover.run(moves, True, layout.space.tenant)
            if worker.has_left():  # it may have used its pages again during the copy
                raise Unavailable(LEFT)
            write.commit(slots)
            stored = write.count
        record("put", worker, sum(move.size for move in moves), started)
        if stored < len(keys):
            raise no_room(stored if first is None else int(first[stored]), total)

    async def get(
        self, worker: Endpoint, keys: np.ndarray, request: Request, chain: list[Hold] | None = None
    ) -> None:
        started, layout, store = time.perf_counter(), worker.layout, self._store
        await store.shares.give_way(layout.space.tenant)
        rows = store.find(layout.space, keys)
        moves, loaded = [], 0
        for run, length in self._runs(layout, rows, request, len(keys)):
            found = cover(layout.space, run.shape, request.want, length)
            if found.missing or not run.shape:
                break
            for index, part in found.parts:
                ends = layout, run.shape[index].frame, part
                plan = plan_of(*ends, False) if worker.mover.dma_run else cpu_get_plan(*ends)
                slots = store.addresses(run.extents[:, index])
                moves.append(Move(plan, slots, request.pages[run.start : run.stop]))
            loaded = run.stop
        size = sum(move.size for move in moves)
        with store.hold(layout.space, rows[:loaded]) as hold:
            if chain is None:
                store.use(hold.rows, Use.GET)
            else:
                await self._add_to_chain(chain, hold, False)
            with store.short_gets.copying(size):
                await worker.mover.run(moves, False, layout.space.tenant)
        record("get", worker, size, started)
        if loaded < len(keys):
            raise missing(loaded, len(keys))

    def frames_for(self, worker: Endpoint) -> tuple[Frame, ...]:
        return frames_for(worker.layout, self._host_layout, worker.mover.dma_run)

    def reopen(self, frame: Frame, keys: np.ndarray) -> LayerWrite | None:
        return LayerWrite.open(self._store, self._writers, frame, keys)

    async def end_chain(self, chain: list[Hold], to_pool: bool) -> None:
        if chain:
            holds, chain[:] = chain[:], []
            await self._store.end_chain(holds, Use.PUT if to_pool else Use.GET)

    async def _plan(
        self, worker: Endpoint, keys: np.ndarray, request: Request, to_pool: bool
    ) -> None:
        """Plan for the last blocks, which the others mostly resemble."""
        rows = self._store.find(worker.layout.space, keys[-turns.STEP :])
        runs = self._runs(worker.layout, rows, request, len(rows))
        blocks = {(run.shape, length) for run, length in runs}
        arguments = worker.layout, request.want, blocks, worker.mover.dma_run
        if to_pool:
            await asyncio.to_thread(planning.plan_puts, *arguments, self._host_layout)
        else:
            await asyncio.to_thread(planning.plan_gets, *arguments)

    async def _add_to_chain(self, chain: list[Hold], hold: Hold, to_pool: bool) -> None:
        """A worker may never send the rest, so a chain pins no borrowed room, and no place."""
        chain.append(self._store.hold(hold.space, hold.rows))
        shares = self._store.shares
        if shares.pins_too_much(hold.space.tenant) or (
            shares.is_shared and not chain[-1].let_slide()
        ):
            await self.end_chain(chain, to_pool)

    async def _reserve(
        self, write: Write, worker: Endpoint, request: Request, keys: int
    ) -> list[Slots]:
        """Slots for the layers that pieces do not cover yet."""
        layout, frames = worker.layout, self.frames_for(worker)
        slots = []
        for run, length in list(self._runs(layout, write.hold.rows, request, keys)):
            layers = _missing_layers(frames, run.shape, request, length)
            parts = [(frame, frame.region.layers & layers) for frame in frames]
            if layers and run.start < write.count:
                parts = [part for part in parts if part[1]]
                slots += await write.reserve(
                    run.start, run.stop, parts, length, numa_node=worker.numa_node
                )
        return slots

    def _put_moves(self, layout: Layout, request: Request, slots: list[Slots]) -> Iterator[Move]:
        for start, frame, layers, length, extents in slots:
            part = cut(layout.space, frame.region._replace(layers=layers), length)
            if not part.empty:
                pages = request.pages[start : start + len(extents)]
                yield Move(
                    plan_of(layout, frame, part, True), self._store.addresses(extents), pages
                )

    def _runs(
        self, layout: Layout, rows: np.ndarray, request: Request, keys: int
    ) -> Iterator[tuple[Run, int]]:
        """Runs of like blocks, each with its blocks' length. A short last block is its own run."""
        full = layout.space.block_tokens
        for run in self._store.survey(rows):
            if run.stop < keys or request.last_length == full:
                yield run, full
                continue
            if run.start < keys - 1:
                yield run._replace(stop=keys - 1, extents=run.extents[:-1]), full
            yield run._replace(start=keys - 1, extents=run.extents[-1:]), request.last_length


def _missing_layers(frames: tuple[Frame, ...], shape: Shape, request: Request, length: int) -> int:
    space, region = frames[0].space, request.want.region
    layers = 0
    if cut(space, region, length).empty:
        # A rank with no token of a short block still leaves a piece: it tells the block's length.
        for piece in shape:
            layers |= piece.layers if piece.frame in frames and piece.length >= length else 0
        return region.layers & ~layers
    for part in cover(space, shape, request.want, length).missing:
        layers |= part.layers
    return layers


def record(op: str, worker: Endpoint, size: int, started: float) -> None:
    metrics.transferred(op, worker.path, size, time.perf_counter() - started)
