"""Puts and gets of 1 GiB through the public client, beside memcpy and torch.

Every put has new keys, so it copies all its bytes, and evicts to make room for them.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch

import kvd
from kvd.bench.engines import BLOCK_BYTES, Engine, fresh_keys
from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.bench.timing import THREADS, Memcpy, medians

_BLOCKS = 512
_SIZE = _BLOCKS * BLOCK_BYTES
_ROUNDS = 9


def run() -> list[Result]:
    memcpy = Memcpy(_SIZE, THREADS)
    with (
        local_daemon(pool_size=2 * _SIZE, copy_threads=THREADS) as daemon,
        kvd.connect(daemon.socket) as client,
    ):
        return [*_permute(client, memcpy), *_topologies(client, memcpy), *_by_layer(client)]


def _round_trip(name: str, writer: Engine, reader: Engine) -> dict[str, Callable[[], None]]:
    keys: list[bytes] = []

    def put() -> None:
        keys[:] = fresh_keys(_BLOCKS)
        writer.put(keys)

    return {f"put{name}": put, f"get{name}": lambda: reader.get(keys)}


def _speed(name: str, seconds: float, baseline_name: str, baseline: float) -> Result:
    return Result(name, _SIZE / seconds / 1e9, baseline_name, _SIZE / baseline / 1e9, "GB/s")


def _permute(client: kvd.Client, memcpy: Memcpy) -> Iterator[Result]:
    with Engine(client, _BLOCKS) as nhd, Engine(client, _BLOCKS, "KBHND") as hnd:
        rivals = {
            "memcpy": memcpy.single,
            f"memcpy on {THREADS} threads": memcpy.parallel,
            **_round_trip("", nhd, nhd),
            **_round_trip(" without the permute", hnd, hnd),
        }
        took = medians(rivals, _ROUNDS)
        took |= medians(_torch(nhd), 3)
    for op, name in (("put", "put, NHD to HND"), ("get", "get, HND to NHD")):
        for rival in (*list(rivals)[:2], f"{op} without the permute", f"torch's {op}"):
            yield _speed(name, took[op], rival, took[rival])


def _torch(engine: Engine) -> dict[str, Callable[[], None]]:
    """What a connector without kvd does: gather the pages, then permute them."""
    host = torch.ones((32, _BLOCKS, 8, 2, 16, 128), dtype=torch.bfloat16)
    pages = torch.tensor(engine.pages)

    def put() -> None:
        for layer, tensor in zip(host, engine.tensors[0], strict=True):
            layer.copy_(tensor.index_select(1, pages).permute(1, 3, 0, 2, 4))

    def get() -> None:
        for layer, tensor in zip(host, engine.tensors[0], strict=True):
            tensor.index_copy_(1, pages, layer.permute(2, 0, 3, 1, 4))

    return {"torch's put": put, "torch's get": get}


def _topologies(client: kvd.Client, memcpy: Memcpy) -> Iterator[Result]:
    pairs = {
        "TP4 to TP2": ((4, 1), (2, 1)),
        "TP2 to TP8": ((2, 1), (8, 1)),
        "DCP2, interleave 1, to TP1": ((1, 2), (1, 1)),
        "TP1 to DCP2, interleave 1": ((1, 1), (1, 2)),
    }
    for name, (writes, reads) in pairs.items():
        with (
            Engine(client, _BLOCKS, "KBNHD", *writes) as writer,
            Engine(client, _BLOCKS, "KBNHD", *reads) as reader,
        ):
            took = medians({"memcpy": memcpy.single, **_round_trip("", writer, reader)}, 5)
        for op in ("put", "get"):
            yield _speed(f"{name}: {op}", took[op], "memcpy", took["memcpy"])


def _by_layer(client: kvd.Client) -> Iterator[Result]:
    blocks = 2048 // 16
    with Engine(client, blocks) as engine:
        (cache,) = engine.caches

        def puts() -> Iterator["Future[None]"]:
            keys = fresh_keys(blocks)
            return (cache.put(keys, engine.pages, layers=[layer]) for layer in range(32))

        rivals: dict[str, Callable[[], object]] = {
            "one call": lambda: engine.put(fresh_keys(blocks)),
            "layer by layer": lambda: [future.result() for future in list(puts())],
            "waiting for each layer": lambda: [future.result() for future in puts()],
        }
        took = medians(rivals, 15)
    for name in list(rivals)[1:]:
        whole = took["one call"] * 1e3
        yield Result(f"put of 2,048 tokens, {name}", took[name] * 1e3, "one call", whole, "ms")
