"""How long a daemon takes to serve again after SIGKILL, with a million blocks and with none."""

import tempfile
import time
from contextlib import closing

from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Result
from kvd.errors import Unavailable
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_BLOCKS = 1_000_000
_BATCH = 125_000
_GROUP = pb.Group(layers=[0], kv_heads=1, head_dim=1, planes=1, dtype="uint8")
_MODEL = pb.Model(name="restart", block_tokens=1, groups=[_GROUP])


def run() -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="kvd-", dir="/dev/shm") as folder:
        flags = {"pool_file": f"{folder}/pool", "pool_size": "2GiB"}
        _start(flags, expected=0)
        empty = _start(flags, expected=0, then_put=_BLOCKS)
        full = _start(flags, expected=_BLOCKS)
    return [Result("restart with a million blocks", full, "with none", empty, "s")]


def _start(flags: dict[str, str], expected: int, then_put: int = 0) -> float:
    """Seconds from the launch to the first answer. The daemon is killed at the end."""
    started = time.perf_counter()
    with local_daemon(None, **flags) as daemon, closing(Connection(daemon.socket, 600)) as link:
        blocks = link.call("Status", pb.StatusRequest()).pool.blocks
        seconds = time.perf_counter() - started
        if blocks != expected:
            raise Unavailable(f"{blocks} of {expected} blocks came back; report this")
        for first in range(0, then_put, _BATCH):
            keys = [number.to_bytes(32, "little") for number in range(first, first + _BATCH)]
            inline = pb.Inline(model=_MODEL, keys=keys)
            link.call("Put", pb.PutRequest(blocks=inline, data=bytes(_BATCH)))
    return seconds
