"""Mooncake's transfer engine: scattered pieces from one process to another, over TCP."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np
from mooncake.engine import TransferEngine

from scripts.bench_peers.peers.harness import serve, timed


class _End:
    def __init__(self, memory: np.ndarray) -> None:
        self._engine = TransferEngine()
        self.address = memory.ctypes.data
        _require(self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        _require(self._engine.register_memory(self.address, memory.nbytes))
        self.name = f"127.0.0.1:{self._engine.get_rpc_port()}"
        # A transfer's caller spins. At the lowest priority it leaves the cores to those who copy.
        self._caller = ThreadPoolExecutor(1, initializer=os.nice, initargs=(19,))

    def transfer(self, verb: str, peer: str, own: list[int], remote: list[int], size: int) -> None:
        call = getattr(self._engine, f"batch_transfer_sync_{verb}")
        _require(self._caller.submit(call, peer, own, remote, [size] * len(own)).result())


def _require(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake's transfer engine answered {status}")


def _contents(size: int) -> np.ndarray:
    return np.random.SFC64(0).random_raw(size // 8).view(np.uint8)


def _source(reader: Connection, size: int) -> None:
    memory = _contents(size)
    end = _End(memory)
    reader.send((end.name, end.address))
    while True:
        end.transfer("write", *reader.recv())
        reader.send(None)


def start(size: int, piece: int) -> dict[str, Callable[[], object]]:
    context = multiprocessing.get_context("spawn")
    source, other_end = context.Pipe()
    context.Process(target=_source, args=(other_end, size)).start()
    other_end.close()
    memory = np.ones(size, np.uint8)
    end = _End(memory)
    name, address = source.recv()
    order = np.random.default_rng(0).permutation(size // piece)
    scattered = (address + order * piece).tolist()
    slots = list(range(end.address, end.address + size, piece))

    def read() -> None:
        end.transfer("read", name, slots, scattered, piece)

    def write() -> None:
        source.send((end.name, scattered, slots, piece))
        source.recv()

    def check() -> bool:
        expected = _contents(size).reshape(-1, piece)[order]
        for transfer in (read, write):
            memory.fill(0)
            transfer()
            if not np.array_equal(memory.reshape(-1, piece), expected):
                return False
        return True

    return {"read": lambda: timed(read), "write": lambda: timed(write), "check": check}


if __name__ == "__main__":
    serve(start)
