"""A daemon of the benchmark's own, so that it disturbs no real one."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kvd.bench.scrape import scrape
from kvd.errors import Unavailable

_PINNING_SECONDS = 60


class LocalDaemon(NamedTuple):
    socket: str
    pid: int

    def cpu_seconds(self) -> float:
        tasks = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def free_port() -> int:
    """A port below Linux's ephemeral ones, which any connection might take before it is used."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := 10_000 + secrets.randbelow(20_000)))
            return port


def free_address() -> str:
    return f"127.0.0.1:{free_port()}"


def wait_until_pinned(metrics: str, size: int) -> None:
    """Until a daemon with metrics at this address has pinned so much for its GPUs."""
    deadline = time.monotonic() + _PINNING_SECONDS
    while scrape(f"http://{metrics}", "kvd_cuda_pinned_bytes", {}) < size:
        if time.monotonic() > deadline:
            raise Unavailable("the daemon cannot pin its pool; free some host and GPU memory")
        time.sleep(0.1)


@contextmanager
def local_daemon(env: Mapping[str, str] | None = None, **flags: object) -> Iterator[LocalDaemon]:
    """Keywords are flags of `kvd serve`."""
    # An operator's KVD_POOL_FILE or KVD_DIRECTORY must not reach it.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KVD_")}
    with tempfile.TemporaryDirectory(prefix="kvd-") as folder:
        path, log = Path(folder, "kvd.sock"), Path(folder, "log")
        flags = {"socket": path, "metrics_listen": "off", **flags}
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "kvd", "serve", *arguments],
                env={**inherited, **(env or {})},
                stdout=output,
                stderr=output,
            )
        try:
            while not path.exists():
                if process.poll() is not None:
                    raise Unavailable(f"the daemon did not start:\n{log.read_text()}")
                time.sleep(0.02)
            yield LocalDaemon(str(path), process.pid)
        finally:
            process.kill()
            process.wait()
