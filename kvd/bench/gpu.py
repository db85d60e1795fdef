"""Puts and gets of 1 GiB of vLLM's scattered pages on a GPU.

Each is set beside one pinned cudaMemcpy, and then runs beside a process that saturates the GPU.
"""

import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch

import kvd
from kvd.bench.engines import fresh_keys
from kvd.bench.gpu_load import Load
from kvd.bench.local_daemon import LocalDaemon, local_daemon, wait_until_pinned
from kvd.bench.ports import free_address
from kvd.bench.report import Result
from kvd.bench.scrape import scrape
from kvd.bench.timing import medians
from kvd.bench.vllm_pages import Geometry
from kvd.client.paths.device import Device
from kvd.system import vmm

_SIZE = 1 << 30
_ROUNDS = 9
_CORES_LIMIT = 0.25
_LEAST_RATE = 0.9
_MOST_DELAY = 1.02
# With the path or the mover, and whether the targets apply. For fp8 on TP8, both are worth knowing.
_CASES = [
    (Geometry("bf16", 1), "cuda-vmm", True),
    (Geometry("bf16", 8), "cuda-ipc", True),
    (Geometry("bf16", 8, mla=True), "cuda-vmm", True),
    (Geometry("fp8", 8), "cuda-ipc", False),
    (Geometry("fp8", 8), "kernel", False),
    (Geometry("bf16", 1), "staged", False),
]

Work = Callable[[], object]


def run() -> Iterator[Result]:
    """Raises after the last result if a case could not run, or missed a target."""
    if not torch.cuda.is_available():
        raise kvd.Unavailable("torch sees no GPU; run this on one, with a CUDA build of torch")
    host = torch.ones(_SIZE, dtype=torch.uint8, pin_memory=True)
    device = torch.ones(_SIZE, dtype=torch.uint8, device="cuda")
    memcpy: dict[str, Work] = {
        "memcpy put": lambda: host.copy_(device),
        "memcpy get": lambda: device.copy_(host),
    }
    missed = []
    with Load() as load:
        for geometry, way, has_targets in _CASES:
            try:
                with ExitStack() as undo:
                    for result, is_met in _measure(geometry, way, memcpy, load, undo):
                        missed += [result.name] * (has_targets and not is_met)
                        yield result
            except kvd.Error as error:
                missed.append(f"{geometry.name}, {way} ({error})")
    if missed:
        raise kvd.Error(f"these missed their targets: {'; '.join(missed)}")


def _device_bytes(size: int, is_vmm: bool, undo: ExitStack) -> torch.Tensor:
    if not is_vmm:
        return torch.empty(size, dtype=torch.uint8, device="cuda")
    number = undo.enter_context(Device(torch.device("cuda", 0)).driver())
    address = vmm.create(number, size + -size % vmm.granularity(number), undo)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def _measure(
    geometry: Geometry, way: str, memcpy: dict[str, Work], load: Load, undo: ExitStack
) -> Iterator[tuple[Result, bool]]:
    """Each result, and whether it meets its target."""
    blocks, name = _SIZE // geometry.key_bytes, f"{geometry.name}, {way}"
    size, count = blocks * geometry.key_bytes, blocks * geometry.pages_per_key
    staged, is_vmm, metrics = way == "staged", way == "cuda-vmm", free_address()
    worker = geometry.pages(0, count, lambda size: _device_bytes(size, is_vmm, undo).random_())
    pages, keys = random.Random(0).sample(range(count), count), fresh_keys(blocks)
    mover, route = ("kernel", "kernel") if way == "kernel" else ("auto", "dma")
    daemon = undo.enter_context(
        local_daemon(pool_size=2 * _SIZE, cuda_mover=mover, metrics_listen=metrics)
    )
    client = undo.enter_context(kvd.connect(daemon.socket, timeout=60))
    undo.enter_context(mock.patch.dict(os.environ, KVD_STAGED=str(int(staged))))
    free, total = torch.cuda.mem_get_info()
    cache = client.attach(
        worker.model, worker.tensors, layout=worker.letters, shard=worker.shard, cuda_vmm=is_vmm
    )
    if not staged:
        if cache.path == "staged":
            raise kvd.Unavailable(f"it is staged: {cache.path_reason}")
        wait_until_pinned(metrics, 2 * _SIZE)
    taken = (free - torch.cuda.mem_get_info()[0]) >> 20
    yield Result(f"{name}: device memory taken", taken, "the GPU's", total >> 20, "MiB"), True

    def put() -> None:
        keys[:] = fresh_keys(blocks)
        cache.put(keys, pages).result()

    def get() -> None:
        cache.get(keys, pages).result()

    _check_bytes(worker.tensors, put, get)
    if not staged:
        routed = scrape(f"http://{metrics}", "kvd_cuda_bytes_total", {"route": route})
        result = Result(f"{name}: by {route}", routed / 2**20, "all", 2 * size / 2**20, "MiB")
        yield result, result.ratio >= 1
    took = medians({**memcpy, "put": put, "get": get}, _ROUNDS)
    for op, work in (("put", put), ("get", get)):
        baseline = "pinned cudaMemcpy", _SIZE / took[f"memcpy {op}"] / 1e9, "GB/s"
        result = Result(f"{name}: {op}", size / took[op] / 1e9, *baseline)
        yield result, result.ratio >= _LEAST_RATE
        cores = _cores_of(daemon, work)
        result = Result(f"{name}: the daemon, in {op}s", cores, "the limit", _CORES_LIMIT, "cores")
        yield result, result.ratio < 1
        alone, _ = load.p99_beside(lambda: time.sleep(0.01))
        beside, seconds = load.p99_beside(work)
        yield Result(f"{name}: {op} on a saturated GPU", size / seconds / 1e9, *baseline), True
        step = f"{name}: p99 step of another process, in {op}s"
        result = Result(step, beside * 1e3, "alone", alone * 1e3, "ms")
        yield result, result.ratio < _MOST_DELAY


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
