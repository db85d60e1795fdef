"""Restores and writes of Llama-8B blocks beside fio, and what writing behind costs a copy."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import kvd
from kvd.bench.disk.rivals import FIO_SETUPS, fio, fio_writing, lmcache
from kvd.bench.engines import BLOCK_BYTES, LLAMA, Engine, fresh_keys
from kvd.bench.local_daemon import LocalDaemon, local_daemon
from kvd.bench.ports import free_address
from kvd.bench.report import Judged, Result
from kvd.bench.scrape import scrape
from kvd.bench.timing import timed
from kvd.disk.drive import checksum
from kvd.errors import Unavailable

_BLOCKS = 512
_SIZE = _BLOCKS * BLOCK_BYTES
_SETS = 3  # of that size on the disk, and in fio's file
_PUT = 32  # blocks: a prefill stores its prompt in chunks
_ROUNDS = 7
_POOL = _SIZE * 9 // 8
_DISK = {"disk_size": _SETS * _SIZE * 17 // 16, "disk_write_limit": "off"}


def restores_and_writes(folder: Path) -> Iterator[Judged]:
    metrics = free_address()
    flags = {"pool_size": _POOL, "metrics_listen": metrics, "disk_path": folder / "kvd", **_DISK}
    with (
        local_daemon(None, **flags) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
        Engine(client, _BLOCKS) as engine,
    ):
        daemon.wait_for_disk()
        digest = _randomize(engine)
        fio(folder / "fio", "write", "libaio", 0, _SETS * _SIZE)
        sets = [fresh_keys(_BLOCKS) for _ in range(_SETS)]
        for keys in sets:
            _write(daemon, engine, keys)
        restores, reads = _in_turn(folder, "read", lambda n: _restore(metrics, client, sets[n]))
        _restore(metrics, client, sets[-1])
        _check(engine, sets[-1], digest)
        # The disk is full by now, so each write evicts, and overwrites as fio's does.
        writes, plain = _in_turn(
            folder, "write", lambda _: _write(daemon, engine, fresh_keys(_BLOCKS))
        )
    name = "restore from disk, checksums included"
    yield Judged(_speed(name, restores, "fio", reads), 0.85)
    if rival := lmcache(folder, _SIZE, _SETS):
        yield Judged(_speed(name, restores, "LMCache's fs_native", rival), 1)
    else:
        print("LMCache is not measured; put `lmcache` on the PATH", file=sys.stderr)
    yield Judged(
        _speed("write behind, from the first put to the flush", writes, "fio", plain), 0.85
    )


def copies(folder: Path) -> Iterator[Judged | Result]:
    """One core is left to the disk's threads, with and without a disk."""
    blocks, threads = _BLOCKS // 2, min(max(len(os.sched_getaffinity(0)) - 1, 1), 8)
    flags = {"pool_size": _POOL * 3 // 2, "copy_threads": threads}
    with (
        local_daemon(None, **flags, disk_path=folder / "kvd", **_DISK) as daemon,
        local_daemon(None, **flags) as diskless,
        kvd.connect(daemon.socket, timeout=60) as client,
        kvd.connect(diskless.socket, timeout=60) as other,
        Engine(client, blocks) as engine,
        Engine(other, blocks) as rival,
    ):
        daemon.wait_for_disk()
        rounds = []
        for _ in range(2 * _ROUNDS + 1):
            own = _busy_put_and_get(engine)
            daemon.flush()
            rounds.append((*own, *_busy_put_and_get(rival)))
        # A virtual drive's writes slow the machine's memory, whoever makes them.
        fio(folder / "fio", "write", "libaio", 0, _SETS * _SIZE)
        with fio_writing(folder / "fio", _SETS * _SIZE):
            beside_fio = [_busy_put_and_get(rival) for _ in range(4 * _ROUNDS)][2 * _ROUNDS :]
    speeds = blocks * BLOCK_BYTES / np.median(rounds[1:], axis=0)
    for op, own_speed, without in zip(("put", "get"), speeds[:2], speeds[2:], strict=True):
        yield Judged(_speed(f"{op}, while it writes behind", own_speed, "no disk", without), 0.9)
    disturbed = blocks * BLOCK_BYTES / np.median(beside_fio, axis=0)
    for op, speed, without in zip(("put", "get"), disturbed, speeds[2:], strict=True):
        yield _speed(f"{op} with no disk, while fio writes", speed, "an idle drive", without)


def _busy_put_and_get(engine: Engine) -> tuple[float, float]:
    """The seconds of each. Each comes right after a put, which the disk is then writing."""
    engine.put(fresh_keys(len(engine.pages)))
    keys = fresh_keys(len(engine.pages))
    return timed(partial(engine.put, keys)), timed(partial(engine.get, keys))


def _in_turn(folder: Path, mode: str, own: Callable[[int], float]) -> tuple[float, float]:
    """The median speeds of kvd and of fio's best set-up, over the sets in turn."""
    rounds = []
    for number in range(_ROUNDS + 1):
        speeds = [own(number % _SETS)]
        for index, setup in enumerate(FIO_SETUPS, number * len(FIO_SETUPS)):
            speeds.append(fio(folder / "fio", mode, setup, index % _SETS * _SIZE, _SIZE))
        rounds.append(speeds)
    own_speed, *rivals = map(statistics.median, zip(*rounds[1:], strict=True))
    return own_speed, max(rivals)


def _write(daemon: LocalDaemon, engine: Engine, keys: list[bytes]) -> float:
    (cache,) = engine.caches
    started = time.perf_counter()
    for end in range(_PUT, len(keys) + 1, _PUT):
        cache.put(keys[:end], engine.pages[:end]).result()
    daemon.flush()
    return _SIZE / (time.perf_counter() - started)


def _restore(metrics: str, client: kvd.Client, keys: list[bytes]) -> float:
    """Bytes a second. Blocks that the pool still had are not counted."""
    labels = {"op": "pull", "path": "disk"}
    restored = partial(scrape, f"http://{metrics}", "kvd_path_bytes_total", labels)
    before, started = restored(), time.perf_counter()
    with client.pull(LLAMA, keys).result() as lease:
        seconds = time.perf_counter() - started
    if lease.count < len(keys):
        raise Unavailable(f"only {lease.count} of {len(keys)} blocks came back; report this")
    return (restored() - before) / seconds


def _randomize(engine: Engine) -> list[int]:
    """Give the pages bytes that no drive can compress. Returns each layer's checksum."""
    rng = np.random.default_rng(0)
    for layer in _layers(engine):
        layer[:] = rng.bit_generator.random_raw(len(layer)).view(np.int64)
    return [checksum(layer) for layer in _layers(engine)]


def _check(engine: Engine, keys: list[bytes], digest: list[int]) -> None:
    for layer in _layers(engine):
        layer[:] = 0
    engine.get(keys)
    if [checksum(layer) for layer in _layers(engine)] != digest:
        raise Unavailable("the bytes that came back are not those that were put; report this")


def _layers(engine: Engine) -> list[np.ndarray]:
    return [tensor.view(torch.int64).view(-1).numpy() for tensor in engine.tensors[0]]


def _speed(name: str, speed: float, baseline_name: str, baseline: float) -> Result:
    return Result(name, float(speed) / 1e9, baseline_name, float(baseline) / 1e9, "GB/s")
