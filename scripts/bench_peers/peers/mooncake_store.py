"""Mooncake Store, by its zero-copy batch calls, with the segment in the worker's own process.

Every transfer is then a memcpy. A client copies on one thread, so there is a client for each
thread, and each keeps its blocks in its own segment.
"""

import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mooncake.store
import numpy as np

from scripts.bench_peers.peers import workload
from scripts.bench_peers.peers.harness import THREADS, serve, start_server
from scripts.bench_peers.peers.workload import BLOCK_BYTES, BLOCKS, LAYERS, PAGE_BYTES, SIZE

_PORT = 50051
_BATCH = 16  # blocks in a call; with fewer, the calls to the master slow it down
_CLIENTS = 2 ** int(math.log2(THREADS))  # so that each has whole batches


def _require(results: list[int]) -> None:
    if min(results) < 0:
        raise RuntimeError(f"Mooncake Store answered {min(results)}")


class _Client:
    """Moves each page straight between the worker's tensor and the segment, as it lies."""

    def __init__(self, memory: np.ndarray) -> None:
        self.store = mooncake.store.MooncakeDistributedStore()
        self._memory = memory
        segment = 3 * SIZE // 2 // _CLIENTS
        master = f"127.0.0.1:{_PORT}"
        _require([self.store.setup("127.0.0.1", "P2PHANDSHAKE", segment, 0, "tcp", "", master)])
        _require([self.store.register_buffer(memory.ctypes.data, memory.nbytes)])
        self._own_segment = mooncake.store.ReplicateConfig()
        self._own_segment.preferred_segment = self.store.get_hostname()

    def put(self, keys: list[str], pages: list[int]) -> None:
        runs = self._runs(pages)
        _require(self.store.batch_put_from_multi_buffers(keys, *runs, self._own_segment))

    def get(self, keys: list[str], pages: list[int]) -> None:
        _require(self.store.batch_get_into_multi_buffers(keys, *self._runs(pages)))

    def _runs(self, pages: list[int]) -> tuple[list[list[int]], list[list[int]]]:
        numbers = np.add.outer(pages, np.arange(2 * LAYERS) * BLOCKS)
        addresses = self._memory.ctypes.data + numbers * PAGE_BYTES
        return addresses.tolist(), [[PAGE_BYTES] * 2 * LAYERS] * len(pages)


class _PermutingClient(_Client):
    """Mooncake cannot permute, so NumPy does, through a registered buffer."""

    def __init__(self, memory: np.ndarray) -> None:
        super().__init__(memory)
        self._hnd = memory.transpose(2, 0, 1, 4, 3)
        self._buffer = np.empty((_BATCH, *self._hnd.shape[1:]), memory.dtype)
        _require([self.store.register_buffer(self._buffer.ctypes.data, self._buffer.nbytes)])
        self._slots = [slot.ctypes.data for slot in self._buffer], [BLOCK_BYTES] * _BATCH

    def put(self, keys: list[str], pages: list[int]) -> None:
        for first in range(0, len(keys), _BATCH):
            batch = slice(first, first + _BATCH)
            for slot, page in zip(self._buffer, pages[batch], strict=True):
                np.copyto(slot, self._hnd[page])
            _require(self.store.batch_put_from(keys[batch], *self._slots, self._own_segment))

    def get(self, keys: list[str], pages: list[int]) -> None:
        for first in range(0, len(keys), _BATCH):
            batch = slice(first, first + _BATCH)
            _require(self.store.batch_get_into(keys[batch], *self._slots))
            for slot, page in zip(self._buffer, pages[batch], strict=True):
                np.copyto(self._hnd[page], slot)


class MooncakeStore(workload.Store):
    def __init__(self, permute: bool) -> None:
        master = Path(mooncake.store.__file__).with_name("mooncake_master")
        start_server([master, f"--rpc_port={_PORT}", "--rpc_address=127.0.0.1"], _PORT)
        # With a head's whole vector as the element, NumPy permutes faster than torch does.
        shape = (LAYERS, 2, BLOCKS, workload.TOKENS, workload.HEADS)
        memory = np.empty(shape, f"V{2 * workload.HEAD_DIM}")
        self.layers = list(memory)
        kind = _PermutingClient if permute else _Client
        self._clients = [kind(memory) for _ in range(_CLIENTS)]
        self._threads = ThreadPoolExecutor(_CLIENTS)
        self._puts = itertools.count()

    def before_put(self) -> None:
        _require([self._clients[0].store.remove_all(force=True)])
        put = next(self._puts)
        self._keys = [f"{put}-{block}" for block in range(BLOCKS)]

    def put(self, pages: list[int]) -> None:
        self._share([client.put for client in self._clients], pages)

    def get(self, pages: list[int]) -> None:
        self._share([client.get for client in self._clients], pages)

    def _share(self, calls: list[Callable[..., None]], pages: list[int]) -> None:
        futures = [
            self._threads.submit(call, self._keys[first::_CLIENTS], pages[first::_CLIENTS])
            for first, call in enumerate(calls)
        ]
        for future in futures:
            future.result()


if __name__ == "__main__":
    serve(lambda **options: workload.commands(MooncakeStore(**options)))
