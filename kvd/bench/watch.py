"""Puts into a full pool with a watcher, beside the same puts with none."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from queue import Empty, SimpleQueue

import torch

import kvd
from kvd.bench.engines import fresh_keys
from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result

_POOL = 512 << 20
_ROUNDS = 31
_TURN_SECONDS = 0.4  # several batches of events, since a single put would mostly meet none
# A block's bytes, and the blocks in a put. The first is Llama-8B's, in blocks of 16 tokens.
_CASES = ((2 << 20, 32), (256 << 10, 16), (32 << 10, 128))


class _Writer:
    """A worker that puts new blocks without a break. Its process also reads the events, if any."""

    def __init__(self, stack: ExitStack, client: kvd.Client, size: int, blocks: int) -> None:
        self._client, self._blocks = client, blocks
        self._model = kvd.Model(
            "watched", block_tokens=1, dtype="uint8", layers=1, kv_heads=1, head_dim=size, planes=1
        )
        pages = kvd.shared_empty((blocks, 1, size), dtype=torch.uint8).fill_(1)
        self._cache = stack.enter_context(client.attach(self._model, [pages], layout="BND"))
        self._told: SimpleQueue[bytes] | None = None  # the last key of each "stored"
        for _ in range(_POOL // (size * blocks) + 1):
            self._put()

    def watch(self, stack: ExitStack) -> None:
        watch = stack.enter_context(self._client.watch(self._model, snapshot=False))
        next(watch)
        told = self._told = SimpleQueue()

        def read() -> None:
            for event in watch:
                if event.kind == "stored":
                    told.put(event.keys[-1])

        threading.Thread(target=read).start()

    def turn(self) -> float:
        """The mean seconds of a put, until the watcher has been told of the last."""
        started, last, puts = time.perf_counter(), self._put(), 1
        while time.perf_counter() - started < _TURN_SECONDS:
            last, puts = self._put(), puts + 1
        self._client.locate(self._model, [last])  # it sends the last batch of events off
        try:
            while self._told and self._told.get(timeout=60) != last:
                pass
        except Empty:
            raise kvd.Unavailable("the watcher fell behind; run on a quieter machine") from None
        return (time.perf_counter() - started) / puts

    def _put(self) -> bytes:
        keys = fresh_keys(self._blocks)
        self._cache.put(keys, range(self._blocks)).result()
        return keys[-1]


def run() -> Iterator[Result]:
    # Two daemons, since one that has been watched goes on keeping its journal. Their own
    # difference may be as large as the watcher's cost, so it is measured first.
    with ExitStack() as stack:
        daemons = [stack.enter_context(local_daemon(pool_size=_POOL)) for _ in range(2)]
        clients = [stack.enter_context(kvd.connect(d.socket, timeout=60)) for d in daemons]
        for watched in (False, True):
            for size, blocks in _CASES:
                first, second = _compare(clients, size, blocks, watched)
                name = f"put of {blocks} x {size >> 10:,} KiB, {'' if watched else 'not '}watched"
                yield Result(name, first * 1e6, "an unwatched daemon", second * 1e6, "us")


def _compare(clients: list[kvd.Client], size: int, blocks: int, watched: bool) -> list[float]:
    """The seconds of a put on each daemon, in the round with the median ratio."""
    with ExitStack() as stack:
        writers = [_Writer(stack, client, size, blocks) for client in clients]
        if watched:
            writers[0].watch(stack)
        rounds = [[writer.turn() for writer in writers] for _ in range(_ROUNDS)]
    return sorted(rounds, key=lambda turns: turns[0] / turns[1])[_ROUNDS // 2]
