"""How fast the daemon issues vLLM's pages for eight GPUs at once. It needs no GPU.

A real daemon runs on the stand-in driver, whose copies are made free. So this times all but the
copies: the calls, the store, the plans and the lists of DMA entries.
"""

import ctypes
import os
import random
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import cast

import numpy as np
import torch

from kvd.bench import stand_in
from kvd.bench.engines import fresh_keys
from kvd.bench.local_daemon import local_daemon, wait_until_pinned
from kvd.bench.ports import free_address
from kvd.bench.report import Result
from kvd.bench.scrape import scrape
from kvd.bench.timing import medians
from kvd.bench.vllm_pages import Geometry
from kvd.client.attachment import Attachment, always
from kvd.client.shared import Segment, segment_of, shared_empty
from kvd.client.transfer import Transfer
from kvd.copy.cuda.mover import PROBE_BYTES
from kvd.errors import Unavailable
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_GPUS = 8
_LINKS = 400.0  # GB/s
_POOL = 9 << 30
_ROUND = 1 << 30  # what each GPU moves in a round
_ROUNDS = 41
# With the bytes of one GPU's request.
_CASES = [
    (Geometry("bf16", 8), _ROUND),
    (Geometry("bf16", 1), _ROUND),
    (Geometry("fp8", 4), _ROUND),
    (Geometry("bf16", 8), _ROUND // 2),
    (Geometry("bf16", 8), _ROUND // 8),
]


def run() -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="kvd-") as folder:
        driver, metrics = ctypes.CDLL(str(stand_in.build(Path(folder)))), free_address()
        Path(folder, "eight-gpus").touch()
        env = {"LD_LIBRARY_PATH": folder, "STAND_IN": folder}
        with (
            local_daemon(env, pool_size=_POOL, metrics_listen=metrics) as daemon,
            closing(Connection(daemon.socket, 300)) as connection,
            ExitStack() as stack,
        ):
            nodes = [
                [_Worker(stack, connection, driver, geometry, gpu) for gpu in range(_GPUS)]
                for geometry, _ in _CASES
            ]
            wait_until_pinned(metrics, _POOL)
            Path(folder, "free-copies").touch()
            return [
                result
                for node, (_, size) in zip(nodes, _CASES, strict=True)
                for result in _measure(node, size, connection, metrics)
            ]


class _Worker:
    """Its pages are never touched, so they take no memory."""

    def __init__(
        self,
        stack: ExitStack,
        connection: Connection,
        driver: ctypes.CDLL,
        geometry: Geometry,
        gpu: int,
    ) -> None:
        self.geometry = geometry
        count = _ROUND // geometry.key_bytes * geometry.pages_per_key
        self.pages = np.array(random.Random(gpu).sample(range(count), count))
        self._memory = memory = shared_empty((_ROUND + 2 * PROBE_BYTES,), dtype=torch.uint8)
        pages = geometry.pages(gpu % geometry.tp, count, lambda size: memory[:size])
        request = pages.attach_request(lambda tensor: (0, tensor.data_ptr() - memory.data_ptr()))
        request.memories.add(cuda=_exported(driver, cast(Segment, segment_of(memory)), gpu))
        request.probe.offset, request.probe.content = _ROUND, os.urandom(PROBE_BYTES)
        memory.numpy()[_ROUND:][:PROBE_BYTES] = np.frombuffer(request.probe.content, np.uint8)
        self.attachment = stack.enter_context(closing(Attachment(connection, always(request, []))))


def _exported(driver: ctypes.CDLL, segment: Segment, gpu: int) -> pb.CudaMemory:
    _, size, fd = segment
    uuid, handle = ctypes.create_string_buffer(16), ctypes.create_string_buffer(64)
    driver.stand_in_export(ctypes.c_size_t(size), fd, gpu, uuid, handle)
    return pb.CudaMemory(device=uuid.raw, handle=handle.raw)


def _measure(
    workers: list[_Worker], request_bytes: int, connection: Connection, metrics: str
) -> Iterator[Result]:
    geometry, requests = workers[0].geometry, _ROUND // request_bytes
    blocks = request_bytes // geometry.key_bytes
    keys: list[list[bytes]] = []  # for each request of each engine

    def move(to_pool: bool) -> None:
        if to_pool:
            keys[:] = [fresh_keys(blocks) for _ in range(requests * _GPUS // geometry.tp)]
        futures = []
        for request in range(requests):
            for gpu, worker in enumerate(workers):
                own = keys[gpu // geometry.tp * requests + request]
                transfer = Transfer(
                    to_pool, own, worker.pages.reshape(requests, -1)[request], None, None
                )
                futures.append(worker.attachment.send(transfer.message()))
        for future in futures:
            future.result()

    def by_dma() -> float:
        return scrape(f"http://{metrics}", "kvd_cuda_bytes_total", {"route": "dma"})

    before = by_dma()
    took = medians({"puts": lambda: move(True)}, _ROUNDS)  # with new keys, so they evict too
    connection.call("Clear", pb.ClearRequest())
    move(True)
    took |= medians({"gets": lambda: move(False)}, _ROUNDS)
    if by_dma() - before != (2 * _ROUNDS + 3) * _GPUS * _ROUND:
        raise Unavailable("the daemon did not issue all the bytes as plain DMA; report this")
    for op, seconds in took.items():
        name = f"{geometry.name}: {op} of {request_bytes >> 20} MiB on 8 GPUs"
        yield Result(name, _GPUS * _ROUND / seconds / 1e9, "eight PCIe 5 links", _LINKS, "GB/s")
