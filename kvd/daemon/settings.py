"""What an operator can set."""

import os
import re
from dataclasses import dataclass, field

from kvd.address import own_socket
from kvd.copy.cuda.settings import CudaSettings
from kvd.errors import InvalidRequest
from kvd.peer.directory.settings import DirectorySettings
from kvd.peer.settings import PeerSettings

DEFAULT_METRICS_LISTEN = "127.0.0.1:9477"


@dataclass(frozen=True)
class Settings(PeerSettings, DirectorySettings, CudaSettings):
    socket: str = field(default_factory=own_socket)
    pool_size: int = 4 << 30
    host_layout: str = "HND"
    copy_threads: int = field(default_factory=lambda: min(len(os.sched_getaffinity(0)), 8))
    lease_limit: float = 0.9  # of the pool
    metrics_listen: str = DEFAULT_METRICS_LISTEN


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMGT]iB)?", text)
    if not match:
        raise InvalidRequest(f"{text!r} is no size; write it as 4GiB")
    return int(match[1]) << (10 * " KMGT".index((match[2] or " ")[0]))
