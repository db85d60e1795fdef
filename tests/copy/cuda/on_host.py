"""Runs batches on host memory: copy lists with memmove, the kernel in Triton's interpreter."""

import ctypes
import functools
import importlib.util
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch

from kvd.client.tensors import Pages
from kvd.copy.cpu.mover import CpuMover
from kvd.copy.cuda.launch import TABLE_BYTES, launch_of
from kvd.copy.cuda.routes import LONG_RUN, Buffers, Pinned, Terms, batches_of, shortest_direct_run
from kvd.geometry.piece import Piece, cover, cut
from kvd.geometry.plan import Move, plan_of
from kvd.geometry.request import request_of
from kvd.geometry.slots import frames_for

_cpu = functools.cache(lambda: CpuMover(1))


@functools.cache
def interpreted_kernel():
    pytest.importorskip("triton")
    spec = importlib.util.find_spec("kvd.copy.cuda.kernel")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        spec.loader.exec_module(module)
    return module.run_plan


class HostPool:
    """Slots, and as little of a store as moves need. `routes` are those that have been taken."""

    def __init__(self, mover, order="HND", pinned=True, buffer_bytes=32 << 20, chunk=64 << 20):
        self.mover, self.order, self.buffer_bytes = mover, order, buffer_bytes
        self.memory, *self._buffers = (
            np.empty(n, np.uint8) for n in (16 << 20, *[buffer_bytes] * 2)
        )
        self.buffers = Buffers(*(buffer.ctypes.data for buffer in self._buffers))
        self.pinned = Pinned(self.memory.ctypes.data, len(self.memory) * pinned, chunk)
        self.free, self.pieces, self.routes, self.entries = self.pinned.address, [], set(), 0
        self.allocations, self.long_run = np.zeros(1, np.int64), LONG_RUN

    def put(self, worker, pages, tokens):
        for layout, key_pages, length, blocks in _groups(worker, pages, tokens):
            (frame,) = frames_for(layout, self.order, shortest_direct_run(self.long_run))
            size = -(-frame.size // 64) * 64
            slots = self.free + size * np.array(random.Random(0).sample(blocks, len(blocks)))
            self.free += size * blocks.stop
            assert self.free <= self.pinned.address + len(self.memory)
            self.pieces.append((blocks, Piece(frame, frame.region.layers, length), slots))
            if not (part := cut(layout.space, frame.region, length)).empty:
                self.run(Move(plan_of(layout, frame, part, True), slots, key_pages), True)

    def get(self, worker, pages, tokens):
        for layout, key_pages, length, blocks in _groups(worker, pages, tokens):
            pieces, slots = zip(*(rest for of, *rest in self.pieces if of == blocks), strict=True)
            found = cover(layout.space, pieces, layout.want, length)
            assert not found.missing
            for index, part in found.parts:
                plan = plan_of(layout, pieces[index].frame, part, False)
                self.run(Move(plan, slots[index], key_pages), False)

    def run(self, move, to_pool):
        terms = Terms(self.mover, self.pinned, self.allocations, self.long_run, self.buffer_bytes)
        batches = list(batches_of(move, to_pool, terms))
        assert sum(batch.size for batch in batches) == move.size
        for batch in batches:
            assert batch.route == "dma" or batch.size <= self.buffer_bytes
            self.routes.add(batch.route)
            steps = batch.steps(self.buffers)
            stages = list(zip(steps, (self._kernel, self._dma, self._cpu), strict=True))
            for step, run in stages if to_pool else reversed(stages):
                if step is not None:
                    run(step, to_pool)

    def _kernel(self, move, to_pool):
        table, grid, numbers = launch_of(move, to_pool)
        assert table.nbytes <= TABLE_BYTES
        interpreted_kernel()[grid](torch.from_numpy(table), *numbers)

    def _dma(self, runs, to_pool):
        self.entries += len(runs)
        start, size, chunk = self.pinned
        for device, host, length in reversed(runs.tolist()):
            assert not any((device < self.allocations) & (self.allocations < device + length))
            if 0 <= host - self.buffers.bounce < self.buffer_bytes:
                assert host + length <= self.buffers.bounce + self.buffer_bytes
            else:
                assert start <= host < host + length <= start + size
                assert (host - start) // chunk == (host + length - 1 - start) // chunk
            ctypes.memmove(*((host, device) if to_pool else (device, host)), length)

    def _cpu(self, move, to_pool):
        _cpu().submit([move], to_pool).result()


def _groups(worker, pages, tokens):
    """The whole blocks, and then the short one."""
    layout = Pages(worker.model, None, worker.shard, worker.layout, worker.tensors).layout
    whole, tail = divmod(tokens, worker.model.block_tokens)
    pages = np.array(pages, np.int64)
    table = request_of(layout, whole + bool(tail), pages, None, tail or None, True).pages
    if whole:
        yield layout, table[:whole], worker.model.block_tokens, range(whole)
    if tail:
        yield layout, table[whole:], tail, range(whole, whole + 1)
