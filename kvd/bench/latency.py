"""Small calls beside an empty one, and a get beside another worker's puts."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event

import grpc
import numpy as np
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvd
from kvd.bench.engines import BLOCK_BYTES, LLAMA, Engine, fresh_keys
from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.bench.timing import medians, timed
from kvd.protocol.address import grpc_target

_SMALL = kvd.Model("small", block_tokens=16, layers=1, kv_heads=1, head_dim=64, dtype=torch.float16)
_PUT_BLOCKS = 512


def small_cache(client: kvd.Client, pages: int) -> tuple[kvd.Model, kvd.Cache]:
    """A worker whose blocks have 4 KiB."""
    tensor = kvd.shared_empty((2, pages, 16, 1, 64), dtype=torch.float16).fill_(1)
    return _SMALL, client.attach(_SMALL, [tensor], layout="KBNHD")


@contextmanager
def empty_call(socket: str) -> Iterator[Callable[[], object]]:
    """The health check: a unary call in which the daemon does nothing."""
    with grpc.insecure_channel(grpc_target(socket)) as channel:
        stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        yield lambda: stub.Check(request)


class Watcher:
    """Another process, which makes an empty call every millisecond."""

    def __init__(self, socket: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._longest = context.Value("d", 0.0, lock=False)
        self._process = context.Process(target=_watch, args=(socket, self._longest), daemon=True)

    def longest(self) -> float:
        return self._longest.value

    def longest_during(self, work: Callable[[], object]) -> float:
        self._longest.value = 0.0
        work()
        time.sleep(0.02)  # for the call that was waiting
        return self.longest()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def __enter__(self) -> "Watcher":
        self._process.start()
        while not self.longest() and self._process.is_alive():
            time.sleep(0.01)
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _watch(socket: str, longest: "Synchronized[float]") -> None:
    with empty_call(socket) as call:
        call()
        while True:
            took = timed(call)
            longest.value = max(longest.value, took)
            time.sleep(0.001)


def run() -> list[Result]:
    with (
        local_daemon(pool_size=3 * _PUT_BLOCKS * BLOCK_BYTES) as daemon,
        kvd.connect(daemon.socket) as client,
    ):
        return [*_small_calls(client, daemon.socket), _get_beside_puts(client, daemon.socket)]


def _small_calls(client: kvd.Client, socket: str) -> Iterator[Result]:
    model, cache = small_cache(client, 2048)
    keys = fresh_keys(2048)
    cache.put(keys, range(2048)).result()
    calls = {
        "lookup of 2,048 keys": lambda: client.lookup(model, keys),
        "get of one 4 KiB block": lambda: cache.get(keys[:1], [0]).result(),
    }
    with empty_call(socket) as empty:
        for name, call in calls.items():
            took = medians({"empty": empty, "call": call}, 2000)
            yield Result(name, took["call"] * 1e6, "an empty call", took["empty"] * 1e6, "us")


def _get_beside_puts(client: kvd.Client, socket: str) -> Result:
    context = multiprocessing.get_context("spawn")
    putting, stop = context.Event(), context.Event()
    other = context.Process(target=_keep_putting, args=(socket, putting, stop), daemon=True)
    with Engine(client, 1) as engine:
        keys = fresh_keys(1)
        engine.put(keys)

        def p99() -> float:
            seconds = []
            for _ in range(2000):
                seconds.append(timed(lambda: engine.get(keys)))
                time.sleep(0.001)
            return float(np.percentile(seconds, 99)) * 1e6

        with client.lease(LLAMA, keys, ttl=600):
            idle = p99()
            other.start()
            while not putting.wait(0.1):
                if not other.is_alive():
                    raise kvd.Unavailable("the benchmark's second worker ended; see its output")
            busy = p99()
            stop.set()
            other.join()
    return Result("p99 of a one-block get during 1 GiB puts", busy, "when idle", idle, "us")


def _keep_putting(socket: str, putting: Event, stop: Event) -> None:
    with kvd.connect(socket) as client, Engine(client, _PUT_BLOCKS) as engine:
        while not stop.is_set():
            engine.put(fresh_keys(_PUT_BLOCKS))
            putting.set()
