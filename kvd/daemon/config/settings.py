"""What an operator can set. Flags, variables and the file's keys all come from these fields."""

import math
import mmap
import re
from dataclasses import dataclass, field

from kvd.copy.cuda.settings import CudaSettings
from kvd.peer.directory.settings import DirectorySettings
from kvd.peer.settings import PeerSettings
from kvd.protocol.address import own_socket
from kvd.system import limits
from kvd.system.units import format_size, parse_size

DEFAULT_METRICS_LISTEN = "127.0.0.1:9477"
_MIN_POOL = 64 << 10


def host_and_port(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:/\s]*)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"give HOST:PORT, such as {DEFAULT_METRICS_LISTEN} or [::1]:9477, or off")
    return match[1] or match[2], int(match[3])


def _default_pool_size() -> int:
    # From the total, not from what is free now: a restart must find its pool the same size.
    return min(4 << 30, limits.memory().total // 4 >> 21 << 21)


def _pool_size(text: str) -> int:
    size = parse_size(text, limits.memory().total)
    if size < _MIN_POOL:
        raise ValueError(f"give at least {format_size(_MIN_POOL)}, with its unit, as in 64GiB")
    return size - size % mmap.PAGESIZE


def _threads(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 256:
        raise ValueError("give a whole number from 1 to 256")
    return int(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _share(text: str) -> float:
    share = _number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < share <= 1:
        raise ValueError("give a share above 0 and up to 1, such as 0.9 or 90%")
    return share


def _seconds(text: str) -> float:
    if not 0.1 <= (seconds := _number(text.removesuffix("s"))) <= 86400:
        raise ValueError("give seconds, from 0.1 to 86400")
    return seconds


def _numa(text: str) -> str:
    text = re.sub(r"\s*([,-])\s*", r"\1", text.lower())
    if not re.fullmatch(
        r"auto|split|interleave|off|\d{1,3}(-\d{1,3})?(,\d{1,3}(-\d{1,3})?)*", text
    ):
        raise ValueError("give auto, split, interleave, off, or nodes to bind to, as in 0 or 0,2-3")
    return text


def _metrics_listen(text: str) -> str:
    if text.lower() in ("auto", "off"):
        return text.lower()
    host_and_port(text)
    return text


@dataclass(frozen=True)
class Settings(PeerSettings, DirectorySettings, CudaSettings):
    """A field's metadata has its "help", and may have "choices" or a function to "parse" it."""

    socket: str = field(
        default_factory=own_socket, metadata={"help": "the Unix socket on which workers connect"}
    )
    pool_size: int = field(
        default_factory=_default_pool_size,
        metadata={
            "help": "such as 64GiB or 50%; by default 4GiB, or a quarter of memory if that is less",
            "parse": _pool_size,
        },
    )
    pool_file: str = field(
        default="",
        metadata={"help": "a file on tmpfs or hugetlbfs, in which the cache outlives the daemon"},
    )
    discard_unfit_pool: bool = field(
        default=False,
        metadata={"help": "start empty if the surviving pool has another size or format"},
    )
    host_layout: str = field(
        default="auto",
        metadata={
            "help": "how blocks lie in the pool; auto keeps a writer's pages whole where that pays",
            "choices": ("auto", "HND", "NHD"),
        },
    )
    copy_threads: int = field(
        default_factory=lambda: min(limits.cpus(), 8),
        metadata={"help": "by default the CPUs within the quota, up to 8", "parse": _threads},
    )
    numa: str = field(
        default="auto",
        metadata={
            "help": "auto, split, interleave, off, or the nodes to bind the pool to",
            "parse": _numa,
        },
    )
    lease_limit: float = field(
        default=0.9,
        metadata={"help": "the share of the pool that leases may hold", "parse": _share},
    )
    metrics_listen: str = field(
        default="auto",
        metadata={
            "help": f"HOST:PORT for /metrics and /healthz, or off; auto is {DEFAULT_METRICS_LISTEN}"
            " if that is free",
            "parse": _metrics_listen,
        },
    )
    stall_timeout: float = field(
        default=10.0,
        metadata={
            "help": "seconds after which a stuck event loop or copy fails the health check",
            "parse": _seconds,
        },
    )
    log_level: str = field(
        default="info",
        metadata={"help": "the least that is logged", "choices": ("debug", "info", "warning")},
    )
