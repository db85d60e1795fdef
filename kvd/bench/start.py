"""How long a daemon with empty cache folders takes to serve its first put and get."""

import tempfile
import time

from kvd.bench.local_daemon import local_daemon
from kvd.bench.report import Judged, Result
from kvd.errors import Unavailable
from kvd.v1 import kvd_pb2 as pb

_TARGET_SECONDS = 5.0
_GROUP = pb.Group(layers=[0], kv_heads=1, head_dim=1, planes=1, dtype="uint8")
_BLOCK = pb.Inline(model=pb.Model(name="start", block_tokens=1, groups=[_GROUP]), keys=[b"key"])


def run() -> list[Result | Judged]:
    """Run it straight after `pip install`: a daemon may also keep code beside its source."""
    with tempfile.TemporaryDirectory(prefix="kvd-") as folder:
        env = {"CACHE_DIRECTORY": folder, "XDG_CACHE_HOME": folder}
        first, second = _seconds(env), _seconds(env)
    name = "first start, to a put and a get"
    return [
        Result(name, first, "the second start", second, "s"),
        Judged(Result(name, first, "the target", _TARGET_SECONDS, "s"), 1, is_cost=True),
    ]


def _seconds(env: dict[str, str]) -> float:
    started = time.perf_counter()
    with local_daemon(env, pool_size="1GiB") as daemon:
        daemon.call("Put", pb.PutRequest(blocks=_BLOCK, data=b"x"))
        if daemon.call("Get", pb.GetRequest(blocks=_BLOCK)).data != b"x":
            raise Unavailable("the block did not come back; report this")
        return time.perf_counter() - started
