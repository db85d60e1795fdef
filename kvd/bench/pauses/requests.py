"""Pauses during the requests with the most keys or bytes, on one node."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import torch

import kvd
from kvd.bench.engines import fresh_keys
from kvd.bench.latency import Watcher
from kvd.bench.local_daemon import LocalDaemon, local_daemon
from kvd.bench.pauses.limit import pause_result
from kvd.bench.ports import free_address
from kvd.bench.report import Result
from kvd.bench.scrape import scrape
from kvd.bench.timing import THREADS
from kvd.errors import Unavailable
from kvd.geometry.limits import MAX_KEYS, MAX_TENSORS
from kvd.protocol import wire
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_POOL_SIZE = 2 << 30
_ROUNDS = 3
_LEASES = 4096  # as many as are allowed would take a minute

_Request = Callable[[list[bytes]], object]


def run() -> list[Result]:
    metrics = free_address()
    with _watched(metrics_listen=metrics) as (daemon, client, watcher):
        return [
            *_by_key(client, watcher),
            *_inline(daemon, watcher),
            *_of_the_node(client, daemon, watcher, metrics),
        ]


def with_a_disk(folder: Path) -> Iterator[Result]:
    """It has few rounds, since the blocks of each take a GiB of the drive."""
    model, keys, others = _model(128), fresh_keys(MAX_KEYS), fresh_keys(MAX_KEYS)
    disk = {"disk_path": folder, "disk_size": "3GiB", "disk_write_limit": "off"}

    def pause(op: str, request: _Request, *rounds: list[bytes]) -> Result:
        return _pause(f"{op} of {MAX_KEYS:,} keys, with a disk", watcher, request, [*rounds])

    def save(keys: list[bytes]) -> None:
        cache.put(keys, range(len(keys))).result()
        daemon.flush()

    def pull(keys: list[bytes]) -> None:
        with client.pull(model, keys).result() as lease:
            if lease.count < len(keys):
                raise Unavailable(f"only {lease.count} blocks came back; report this")

    with _watched(**disk) as (daemon, client, watcher):
        cache = _attached(client, model)
        yield pause("put and flush", save, keys, others)
        yield pause("lookup", partial(client.lookup, model), keys, others)
    with _watched(**disk) as (daemon, client, watcher):  # its pool is empty
        yield pause("pull", pull, keys, others)
        yield pause("remove", partial(client.remove, model), keys)
        yield pause("clear", lambda _: daemon.call("Clear", pb.ClearRequest()), others)


@contextmanager
def _watched(**flags: object) -> Iterator[tuple[LocalDaemon, kvd.Client, Watcher]]:
    with (
        local_daemon(None, pool_size=_POOL_SIZE, copy_threads=THREADS, **flags) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
        Watcher(daemon.socket) as watcher,
    ):
        daemon.wait_for_disk()
        yield daemon, client, watcher


def _by_key(client: kvd.Client, watcher: Watcher) -> Iterator[Result]:
    model = _model(128)
    cache = _attached(client, model)

    def retain(keys: list[bytes]) -> None:
        client.retain(model, keys, "chain")
        client.unretain(model, "chain")

    requests: dict[str, _Request] = {
        "put": lambda keys: cache.put(keys, range(len(keys))).result(),
        "get": lambda keys: cache.get(keys, range(len(keys))).result(),
        "lookup": lambda keys: client.lookup(model, keys),
        "lease": lambda keys: client.lease(model, keys).release(),
    }
    only_long: dict[str, _Request] = {
        "pending lease": lambda keys: client.lease(_model(64), keys, pending=True).release(),
        "pull": lambda keys: client.pull(model, keys).result().release(),
        "locate": lambda keys: client.locate(model, keys),
        "retain": retain,
    }
    for count, more in (4096, {}), (MAX_KEYS, only_long):
        rounds = [fresh_keys(count) for _ in range(_ROUNDS)]
        for op, request in (requests | more | {"remove": partial(client.remove, model)}).items():
            yield _pause(f"{op} of {count:,} keys", watcher, request, rounds)


def _inline(daemon: LocalDaemon, watcher: Watcher) -> Iterator[Result]:
    def put(size: int, keys: list[bytes]) -> None:
        blocks = pb.Inline(model=wire.model_message(_model(size)), keys=keys)
        daemon.call("Put", pb.PutRequest(blocks=blocks, data=bytes(len(keys) * size)))

    def get(size: int, keys: list[bytes]) -> None:
        blocks = pb.Inline(model=wire.model_message(_model(size)), keys=keys)
        daemon.call("Get", pb.GetRequest(blocks=blocks))

    for name, count, size in (
        (f"{MAX_KEYS:,} keys", MAX_KEYS, 2),
        ("8 MiB", 8, 1 << 20),
        ("250 MiB", 250, 1 << 20),
    ):
        rounds = [fresh_keys(count) for _ in range(_ROUNDS)]
        for request in put, get:
            yield _pause(
                f"inline {request.__name__} of {name}", watcher, partial(request, size), rounds
            )


def _of_the_node(
    client: kvd.Client, daemon: LocalDaemon, watcher: Watcher, metrics: str
) -> Iterator[Result]:
    """The requests whose work grows with what the daemon has."""
    model = _model(128)
    cache = _attached(client, model)

    def fill() -> None:
        cache.put(fresh_keys(MAX_KEYS), range(MAX_KEYS)).result()

    def snapshot() -> None:
        with client.watch(model) as events:
            next(event for event in events if event.kind == "synced")

    def attach() -> None:
        client.attach(_model(128, MAX_TENSORS), layers, layout="BKND").close()

    def after(prepare: Callable[[], object], name: str, request: Callable[[], object]) -> Result:
        pauses = []
        for _ in range(_ROUNDS):
            prepare()
            pauses.append(watcher.longest_during(request))
        return pause_result(name, pauses)

    daemon.call("Clear", pb.ClearRequest())
    layers = list(kvd.shared_empty((MAX_TENSORS, 16, 2, 1, 64), dtype=torch.uint8))
    yield after(_nothing, f"attach of {MAX_TENSORS:,} tensors", attach)
    clear = partial(daemon.call, "Clear", pb.ClearRequest())
    yield after(fill, f"clear of {MAX_KEYS:,} blocks", clear)
    fill()
    yield after(_nothing, f"watch of {MAX_KEYS:,} blocks", snapshot)
    _take_leases(daemon, model)
    yield after(_nothing, f"status with {_LEASES:,} leases", daemon.status)
    page = partial(scrape, f"http://{metrics}", "kvd_leases", {})
    yield after(_nothing, f"metrics with {_LEASES:,} leases", page)


def _take_leases(daemon: LocalDaemon, model: kvd.Model) -> None:
    request = pb.LeaseRequest(blocks=pb.Blocks(model=wire.model_message(model)), ttl=600)
    with closing(Connection(daemon.socket, 60)) as connection:
        for _ in range(_LEASES // 256):
            for call in [connection.stub.Lease.future(request) for _ in range(256)]:
                call.result()


def _nothing() -> None:
    pass


def _pause(name: str, watcher: Watcher, request: _Request, rounds: list[list[bytes]]) -> Result:
    return pause_result(name, [watcher.longest_during(partial(request, keys)) for keys in rounds])


def _attached(client: kvd.Client, model: kvd.Model) -> kvd.Cache:
    tensor = kvd.shared_empty((MAX_KEYS, 2, 1, 64), dtype=torch.uint8).fill_(1)
    return client.attach(model, [tensor], layout="BKND")


def _model(block_bytes: int, layers: int = 1) -> kvd.Model:
    width = block_bytes // 2
    return kvd.Model(
        "plain", block_tokens=1, layers=layers, kv_heads=1, head_dim=width, dtype="uint8"
    )
