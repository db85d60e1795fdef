"""Puts and gets of 1 GiB of vLLM's scattered pages on a GPU.

Each is set beside one pinned cudaMemcpy, and then runs beside a process that saturates the GPU.
"""

import os
import random
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch

import kvd
from kvd.bench.engines import fresh_keys
from kvd.bench.gpu_load import Load
from kvd.bench.local_daemon import LocalDaemon, free_address, local_daemon, wait_until_pinned
from kvd.bench.report import Result
from kvd.bench.scrape import scrape
from kvd.bench.timing import medians
from kvd.bench.vllm_pages import Geometry

_SIZE = 1 << 30
_ROUNDS = 9
_CORES_LIMIT = 0.25
# With the daemon's `cuda_mover`, or staged. For fp8 on TP8, both ways are worth knowing.
_CASES = [
    (Geometry("bf16", 1), "auto"),
    (Geometry("bf16", 8), "auto"),
    (Geometry("bf16", 8, mla=True), "auto"),
    (Geometry("fp8", 8), "auto"),
    (Geometry("fp8", 8), "kernel"),
    (Geometry("bf16", 1), "staged"),
]

Work = Callable[[], object]


def run() -> list[Result]:
    if not torch.cuda.is_available():
        raise kvd.Unavailable("torch sees no GPU; run this on one, with a CUDA build of torch")
    host = torch.ones(_SIZE, dtype=torch.uint8, pin_memory=True)
    device = torch.ones(_SIZE, dtype=torch.uint8, device="cuda")
    memcpy: dict[str, Work] = {
        "memcpy put": lambda: host.copy_(device),
        "memcpy get": lambda: device.copy_(host),
    }
    with Load() as load:
        return [result for case in _CASES for result in _measure(*case, memcpy, load)]


def _random_bytes(size: int) -> torch.Tensor:
    return torch.randint(256, (size,), dtype=torch.uint8, device="cuda")


def _measure(geometry: Geometry, way: str, memcpy: dict[str, Work], load: Load) -> Iterator[Result]:
    blocks = _SIZE // geometry.key_bytes
    size, count = blocks * geometry.key_bytes, blocks * geometry.pages_per_key
    worker = geometry.pages(0, count, _random_bytes)
    pages, keys = random.Random(0).sample(range(count), count), fresh_keys(blocks)
    staged, metrics = way == "staged", free_address()
    name = geometry.name if way == "auto" else f"{geometry.name}, {way}"
    with (
        local_daemon(
            pool_size=2 * _SIZE, cuda_mover="auto" if staged else way, metrics_listen=metrics
        ) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
        mock.patch.dict(os.environ, KVD_STAGED=str(int(staged))),
    ):
        free, total = torch.cuda.mem_get_info()
        cache = client.attach(
            worker.model, worker.tensors, layout=worker.letters, shard=worker.shard
        )
        if not staged:
            if cache.path == "staged":
                raise kvd.Unavailable("CUDA IPC does not work here; see the warning above")
            wait_until_pinned(metrics, 2 * _SIZE)
        taken = free - torch.cuda.mem_get_info()[0]

        def put() -> None:
            keys[:] = fresh_keys(blocks)
            cache.put(keys, pages).result()

        def get() -> None:
            cache.get(keys, pages).result()

        _check_bytes(worker.tensors, put, get)
        took = medians({**memcpy, "put": put, "get": get}, _ROUNDS)
        route = {"route": "kernel" if way == "kernel" else "dma"}
        if not staged and scrape(f"http://{metrics}", "kvd_cuda_bytes_total", route) < size:
            raise kvd.Unavailable(f"{name} missed the route {route['route']}; see `kvd doctor`")
        yield Result(f"{name}: device memory taken", taken >> 20, "the GPU's", total >> 20, "MiB")
        for op, work in (("put", put), ("get", get)):
            baseline = "pinned cudaMemcpy", _SIZE / took[f"memcpy {op}"] / 1e9, "GB/s"
            yield Result(f"{name}: {op}", size / took[op] / 1e9, *baseline)
            cores = _cores_of(daemon, work)
            yield Result(f"{name}: the daemon, in {op}s", cores, "the limit", _CORES_LIMIT, "cores")
            alone, _ = load.p99_beside(lambda: time.sleep(0.01))
            beside, seconds = load.p99_beside(work)
            yield Result(f"{name}: {op} on a saturated GPU", size / seconds / 1e9, *baseline)
            step = f"{name}: p99 step of another process, in {op}s"
            yield Result(step, beside * 1e3, "alone", alone * 1e3, "ms")


def _cores_of(daemon: LocalDaemon, work: Work) -> float:
    started, used = time.monotonic(), daemon.cpu_seconds()
    while time.monotonic() - started < 1:
        work()
    return (daemon.cpu_seconds() - used) / (time.monotonic() - started)


def _check_bytes(tensors: list[torch.Tensor], put: Work, get: Work) -> None:
    as_bytes = [tensor.view(torch.uint8) for tensor in tensors]  # a NaN equals nothing
    expected = [tensor.cpu().clone() for tensor in as_bytes]
    put()
    for tensor in as_bytes:
        tensor.zero_()
    get()
    if not all(a.cpu().equal(b) for a, b in zip(as_bytes, expected, strict=True)):
        raise kvd.Error("a get gave other bytes than were put; do not use this path, and report it")
