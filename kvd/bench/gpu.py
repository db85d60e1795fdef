"""Puts and gets of 1 GiB of scattered NHD pages on a GPU, for each mover and the staged path.

Each is set beside one pinned cudaMemcpy, and then runs beside a process that saturates the GPU.
"""

import os
import random
import time
import urllib.request
from collections.abc import Callable, Iterator
from unittest import mock

import torch

import kvd
from kvd.bench.engines import BLOCK_BYTES, LLAMA, fresh_keys
from kvd.bench.gpu_load import Load
from kvd.bench.local_daemon import free_address, local_daemon
from kvd.bench.report import Result
from kvd.bench.timing import medians

_BLOCKS = 512
_SIZE = _BLOCKS * BLOCK_BYTES
_ROUNDS = 9
_PINNING_SECONDS = 60


def run() -> list[Result]:
    if not torch.cuda.is_available():
        raise kvd.Unavailable("torch sees no GPU; run this on one, with a CUDA build of torch")
    shape = (2, _BLOCKS, 16, 8, 128)
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(32)]
    memcpy = _pinned_memcpy()
    with Load() as load:
        ways = ("dma", "kernel", "staged")
        return [result for way in ways for result in _measure(way, tensors, memcpy, load)]


def _pinned_memcpy() -> dict[str, Callable[[], object]]:
    host = torch.ones(_SIZE, dtype=torch.uint8, pin_memory=True)
    device = torch.ones(_SIZE, dtype=torch.uint8, device="cuda")
    return {"memcpy put": lambda: host.copy_(device), "memcpy get": lambda: device.copy_(host)}


def _measure(
    way: str, tensors: list[torch.Tensor], memcpy: dict[str, Callable[[], object]], load: Load
) -> Iterator[Result]:
    staged, metrics = way == "staged", free_address()
    pages, keys = random.Random(0).sample(range(_BLOCKS), _BLOCKS), fresh_keys(_BLOCKS)
    with (
        local_daemon(
            pool_size=2 * _SIZE, cuda_mover="auto" if staged else way, metrics_listen=metrics
        ) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
        mock.patch.dict(os.environ, KVD_STAGED=str(int(staged))),
    ):
        free, total = torch.cuda.mem_get_info()
        cache = client.attach(LLAMA, tensors, layout="KBNHD")
        taken = free - torch.cuda.mem_get_info()[0]
        if not staged:
            _wait_until_pinned(cache, metrics)

        def put() -> None:
            keys[:] = fresh_keys(_BLOCKS)
            cache.put(keys, pages).result()

        def get() -> None:
            cache.get(keys, pages).result()

        _check_bytes(tensors, put, get)
        took = medians({**memcpy, "put": put, "get": get}, _ROUNDS)
        if way == "kernel" and _metric(metrics, 'kvd_cuda_bytes_total{route="kernel"}') < _SIZE:
            raise kvd.Unavailable("the kernel did not run; install triton, and see `kvd doctor`")
        yield Result(f"{way}: device memory taken", taken >> 20, "the GPU's", total >> 20, "MiB")
        for op, work in (("put", put), ("get", get)):
            baseline = "pinned cudaMemcpy", _SIZE / took[f"memcpy {op}"] / 1e9, "GB/s"
            yield Result(f"{way}: {op}", _SIZE / took[op] / 1e9, *baseline)
            alone, _ = load.p99_beside(lambda: time.sleep(0.01))
            beside, seconds = load.p99_beside(work)
            yield Result(f"{way}: {op} on a saturated GPU", _SIZE / seconds / 1e9, *baseline)
            name = f"{way}: p99 step of another process, during {op}s"
            yield Result(name, beside * 1e3, "alone", alone * 1e3, "ms")


def _check_bytes(
    tensors: list[torch.Tensor], put: Callable[[], None], get: Callable[[], None]
) -> None:
    expected = [tensor.cpu().clone() for tensor in tensors]
    put()
    for tensor in tensors:
        tensor.zero_()
    get()
    if not all(a.cpu().equal(b) for a, b in zip(tensors, expected, strict=True)):
        raise kvd.Error("a get gave other bytes than were put; do not use this path, and report it")


def _wait_until_pinned(cache: kvd.Cache, metrics: str) -> None:
    if cache.path != "cuda-ipc":
        raise kvd.Unavailable("CUDA IPC does not work here; see the warning above for the cure")
    deadline = time.monotonic() + _PINNING_SECONDS
    while _metric(metrics, "kvd_cuda_pinned_bytes") < 2 * _SIZE:
        if time.monotonic() > deadline:
            raise kvd.Unavailable("the daemon cannot pin its pool; raise `ulimit -l`")
        time.sleep(0.1)


def _metric(address: str, series: str) -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics", timeout=10) as page:
        lines = page.read().decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(series + " "))
