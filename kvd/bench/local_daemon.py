"""A daemon of the benchmark's own, so that it disturbs no real one."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kvd.bench.scrape import scrape
from kvd.errors import InvalidRequest, Unavailable
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_PINNING_SECONDS = 60
_FLUSH_SECONDS = 300


class LocalDaemon(NamedTuple):
    socket: str
    pid: int

    def cpu_seconds(self) -> float:
        tasks = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

    def call(self, method: str, request: Any) -> Any:
        with closing(Connection(self.socket, 2 * _FLUSH_SECONDS)) as connection:
            return connection.call(method, request)

    def status(self) -> Any:
        return self.call("Status", pb.StatusRequest())

    def flush(self) -> None:
        if left := self.call("Flush", pb.FlushRequest(timeout=_FLUSH_SECONDS)).unwritten_blocks:
            cause = self.status().drives[0].problem or "it is too small or too slow"
            raise Unavailable(f"{left} blocks did not reach the disk: {cause}")

    def wait_for_disk(self) -> None:
        """Until its index is read, and its files are made."""
        while (status := self.status()).disk_loading:
            time.sleep(0.02)
        for drive in status.drives:
            if drive.problem:
                raise Unavailable(f"cannot use {drive.path}: {drive.problem}")


def disk_folder(path: str) -> "tempfile.TemporaryDirectory[str]":
    """A folder of the benchmark's own, on the drive that `path` is on."""
    try:
        return tempfile.TemporaryDirectory(prefix="kvd-bench-", dir=os.path.abspath(path))
    except OSError as error:
        raise InvalidRequest(
            f"cannot make a folder in {path}: {error.strerror}; give another --disk-path"
        ) from None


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
