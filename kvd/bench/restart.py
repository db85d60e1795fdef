"""How long after SIGKILL a daemon gives its first hit, with ten million blocks and with one."""

import shutil
import tempfile
import time
from contextlib import closing

from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Judged, Result
from kvd.errors import Unavailable
from kvd.protocol.connection import Connection
from kvd.system import limits
from kvd.v1 import kvd_pb2 as pb

_BLOCKS, _TARGET_SECONDS = 10_000_000, 2.0
_BATCH = 125_000
_SLOT_BYTES, _INDEX_BYTES = 2048, 180  # for each block
_SPARE = 768 << 20
_FOLDER = "/dev/shm"
_GROUP = pb.Group(layers=[0], kv_heads=1, head_dim=1, planes=1, dtype="uint8")
_MODEL = pb.Model(name="restart", block_tokens=1, groups=[_GROUP])


def run() -> list[Result | Judged]:
    """With too little memory for ten million blocks, it takes fewer, and judges nothing."""
    room = min(limits.memory().available, shutil.disk_usage(_FOLDER).free) - _SPARE
    blocks = min(max(room // (_SLOT_BYTES + _INDEX_BYTES) // _BATCH, 1) * _BATCH, _BLOCKS)
    bare, full = restart_seconds(1), restart_seconds(blocks)
    name = f"first hit after a restart with {blocks:,} blocks"
    rows: list[Result | Judged] = [Result(name, full, "with one", bare, "s")]
    if blocks == _BLOCKS:
        rows.append(Judged(Result(name, full, "the target", _TARGET_SECONDS, "s"), 1, is_cost=True))
    return rows


def restart_seconds(blocks: int) -> float:
    """From the launch to the bytes of a block that a killed daemon stored. The median of three."""
    with tempfile.TemporaryDirectory(prefix="kvd-", dir=_FOLDER) as folder:
        flags = {"pool_file": f"{folder}/pool", "pool_size": max(blocks * _SLOT_BYTES, 1 << 20)}
        with local_daemon(None, **flags) as daemon:
            for first in range(0, blocks, _BATCH):
                numbers = range(first, min(first + _BATCH, blocks))
                daemon.call("Put", pb.PutRequest(blocks=_named(numbers), data=_bytes(numbers)))
        return sorted(_first_hit(flags, blocks) for _ in range(3))[1]


def _first_hit(flags: dict[str, object], blocks: int) -> float:
    wanted, started = range(blocks // 2, blocks // 2 + 1), time.perf_counter()
    with local_daemon(None, **flags) as daemon, closing(Connection(daemon.socket, 600)) as link:
        data = link.call("Get", pb.GetRequest(blocks=_named(wanted))).data
        seconds = time.perf_counter() - started
        found = daemon.status().pool.blocks
    if found != blocks or data != _bytes(wanted):
        raise Unavailable(f"{found} of {blocks} blocks came back, or a wrong one; report this")
    return seconds


def _named(numbers: range) -> pb.Inline:
    return pb.Inline(model=_MODEL, keys=[number.to_bytes(32, "little") for number in numbers])


def _bytes(numbers: range) -> bytes:
    return bytes(number % 251 + 1 for number in numbers)
