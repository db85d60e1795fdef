"""Pulls of 1 GiB between two daemons, beside a bare socket. All but one use TCP on loopback.

Keys are pulled in another order than they were put, so no two pieces are neighbours at the source.
"""

import random
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
import torch

import kvd
from kvd.bench.engines import BLOCK_BYTES, LLAMA, Engine, fresh_keys
from kvd.bench.local_daemon import local_daemon
from kvd.bench.ports import free_address
from kvd.bench.report import Judged, Result
from kvd.bench.timing import timed
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_SIZE = 1 << 30
_ROUNDS = 7
_TCP = {"UCX_TLS": "tcp"}

Timer = Callable[[], float]  # does the work once, and returns its seconds


def run() -> list[Judged]:
    cases = {
        "pull, whole blocks": _llama_pulls(1, _SIZE, None),
        "pull, TP8 source, half of the heads": _llama_pulls(8, 2 * _SIZE, kvd.Shard(tp=(0, 2))),
        "pull, TP1 source, half of the heads": _llama_pulls(1, 2 * _SIZE, kvd.Shard(tp=(0, 2))),
        "pull, 256 KiB pieces": piece_pulls(256 << 10),
        "pull, 32 KiB pieces": piece_pulls(32 << 10),
        "pull, whole blocks, from a daemon's memory": _llama_pulls(1, _SIZE, None, {}),
    }
    results = []
    with socket_copies() as bare:
        for name, case in cases.items():
            with case as pull:
                rounds = [(pull(), bare()) for _ in range(_ROUNDS + 1)][1:]
            own, rival = (_SIZE / statistics.median(s) / 1e9 for s in zip(*rounds, strict=True))
            results.append(Judged(Result(name, own, "a bare socket", rival, "GB/s"), 1.0))
    return results


@contextmanager
def piece_pulls(piece_bytes: int, size: int = _SIZE) -> Iterator[Timer]:
    """Times pulls of `size` bytes in scattered pieces of `piece_bytes`, a multiple of 8 KiB.

    On leaving, it pulls once more and checks the bytes.
    """
    heads, count = piece_bytes // 8192, size // piece_bytes
    model = kvd.Model(
        "pieces", block_tokens=16, layers=1, kv_heads=heads, head_dim=64, dtype=torch.int32
    )
    keys, pages = fresh_keys(count), range(count)
    tensor = kvd.shared_empty((count, heads, 2, 16, 64), dtype=torch.int32)
    words = torch.arange(tensor.numel(), dtype=torch.int32, out=tensor.view(-1))
    with _pair(size) as pair:
        with pair.source.attach(model, [tensor], layout="BHKND") as cache:
            cache.put(keys, pages).result()
        pull = pair.timer(model, keys, None)
        yield pull
        pull()
        with pair.reader.attach(model, [tensor.zero_()], layout="BHKND") as cache:
            cache.get(keys, pages).result()
    if not torch.equal(words, torch.arange(len(words), dtype=torch.int32)):
        raise kvd.PullFailed("the bytes that came are not those that were put; report this")


@contextmanager
def socket_copies(size: int = _SIZE) -> Iterator[Timer]:
    """Times one stream of `size` bytes between two touched buffers, a thread at each end."""
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
        ThreadPoolExecutor(1) as thread,
    ):

        def copy() -> None:
            sending, rest = thread.submit(sender.sendall, source.data), target.data
            while rest:
                rest = rest[receiver.recv_into(rest) :]
            sending.result()

        yield lambda: timed(copy)


@contextmanager
def _llama_pulls(
    tp: int, stored: int, shard: kvd.Shard | None, env: dict[str, str] = _TCP
) -> Iterator[Timer]:
    keys = fresh_keys(stored // BLOCK_BYTES)
    with _pair(stored, env) as pair:
        with Engine(pair.source, len(keys), tp=tp) as engine:
            engine.put(keys)
        yield pair.timer(LLAMA, keys, shard)


class _Pair(NamedTuple):
    source: kvd.Client
    reader: kvd.Client
    operator: Connection  # to the reader

    def timer(self, model: kvd.Model, keys: list[bytes], shard: kvd.Shard | None) -> Timer:
        keys = random.Random(0).sample(keys, len(keys))
        ticket = self.source.lease(model, keys, ttl=3600).ticket

        def pull() -> float:
            self.operator.call("Clear", pb.ClearRequest())
            started = time.perf_counter()
            with self.reader.pull(model, keys, ticket, shard=shard).result() as lease:
                seconds = time.perf_counter() - started
            if lease.count < len(keys):
                raise kvd.PullFailed(f"only {lease.count} of {len(keys)} blocks came; report this")
            return seconds

        return pull


@contextmanager
def _pair(stored: int, env: dict[str, str] = _TCP) -> Iterator[_Pair]:
    with (
        local_daemon(env, pool_size=stored * 5 // 4, peer_listen=free_address()) as source,
        local_daemon(env, pool_size=stored * 5 // 4) as reader,
        kvd.connect(source.socket, timeout=60) as prefill,
        kvd.connect(reader.socket, timeout=60) as decode,
        closing(Connection(reader.socket, 60)) as operator,
    ):
        yield _Pair(prefill, decode, operator)
