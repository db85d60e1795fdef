"""A start after SIGKILL with ten million pieces on disk, and the memory that their index takes."""

import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import kvd
from kvd.bench.local_daemon import LocalDaemon, local_daemon
from kvd.bench.report import Judged, Result
from kvd.errors import Unavailable
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb

PIECES = 10_000_000
_PROMPT = 2000  # blocks, each of one piece: the most names that so many pieces can have
_POOL = 1 << 30
_DISK_FOR_PIECE = 4400  # a page, and its share of the index
_ROUNDS = 3
_MODEL = kvd.Model(
    "start", block_tokens=1, layers=1, kv_heads=1, head_dim=8, dtype="uint8", planes=1
)


def run(folder: Path) -> Iterator[Judged]:
    flags = {"disk_path": folder, "disk_size": PIECES * _DISK_FOR_PIECE, "disk_write_limit": "off"}
    print(f"writing {PIECES:,} pieces ...", file=sys.stderr)
    with local_daemon(None, pool_size=_POOL, **flags) as daemon:
        daemon.wait_for_disk()
        for prompt in range(PIECES // _PROMPT):
            _put(daemon, _keys(prompt))
            if prompt % 25 == 0:  # a full pool spares only its latest eighth, even if unwritten
                daemon.flush()
        daemon.flush()
        _check_count(daemon, "reached the disk")
    rounds = [(*_start(flags), *_start({})) for _ in range(_ROUNDS)]
    first, loaded, memory, plain, _, plain_memory = map(
        statistics.median, zip(*rounds, strict=True)
    )
    name = f"start with {PIECES:,} pieces"
    yield Judged(Result(f"{name}: from memory", first, "no disk", plain, "s"), 1.25, is_cost=True)
    yield Judged(Result(f"{name}: from disk", loaded, "the limit", 30, "s"), 1, is_cost=True)
    each = (memory - plain_memory) / PIECES
    yield Judged(Result("memory for each piece", each, "the limit", 100, "B"), 1, is_cost=True)


def _start(flags: dict[str, object]) -> tuple[float, float, int]:
    """Seconds to the first hit in memory, and to hits from the whole disk. Then the memory used."""
    started = time.perf_counter()
    with local_daemon(None, pool_size=_POOL, **flags) as daemon:
        _put(daemon, fresh := [os.urandom(32)])
        _check(daemon, fresh)
        first = time.perf_counter() - started
        if flags:
            daemon.wait_for_disk()
            _check_count(daemon, "came back")
            with kvd.connect(daemon.socket, timeout=60) as client:
                for keys in _keys(0), _keys(PIECES // _PROMPT - 1):
                    with client.pull(_MODEL, keys).result():
                        _check(daemon, keys)
        return first, time.perf_counter() - started, _resident(daemon)


def _keys(prompt: int) -> list[bytes]:
    return [n.to_bytes(32, "little") for n in range(prompt * _PROMPT, (prompt + 1) * _PROMPT)]


def _inline(keys: list[bytes]) -> pb.Inline:
    return pb.Inline(model=wire.model_message(_MODEL), keys=keys)


def _data(keys: list[bytes]) -> bytes:
    return b"".join(key[:8] for key in keys)


def _put(daemon: LocalDaemon, keys: list[bytes]) -> None:
    daemon.call("Put", pb.PutRequest(blocks=_inline(keys), data=_data(keys)))


def _check(daemon: LocalDaemon, keys: list[bytes]) -> None:
    if daemon.call("Get", pb.GetRequest(blocks=_inline(keys))).data != _data(keys):
        raise Unavailable("the bytes that came back are not those that were put; report this")


def _check_count(daemon: LocalDaemon, what: str) -> None:
    if (blocks := sum(model.blocks for model in daemon.status().disk_models)) < PIECES:
        raise Unavailable(f"{blocks} of {PIECES} blocks {what}; report this")


def _resident(daemon: LocalDaemon) -> int:
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) << 10
