"""A directory of the benchmark's own: one server, or a cluster."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import redis

from kvd.bench.ports import free_port
from kvd.errors import Unavailable


class LocalDirectory(NamedTuple):
    url: str
    clients: list[Any]  # one for each server
    processes: list["subprocess.Popen[bytes]"]

    def total(self, *fields: str) -> float:
        """The sum of these fields of INFO, over all servers."""
        infos = [client.info() for client in self.clients]
        return sum(info[field] for info in infos for field in fields)

    def seconds(self) -> float:
        """Of processor time."""
        return self.total("used_cpu_user", "used_cpu_sys")


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        with suppress(redis.ConnectionError):
            if condition():
                return
        time.sleep(0.002)
    raise Unavailable(f"the benchmark waited in vain for {what}; run it on a quieter machine")


@contextmanager
def local_directory(primaries: int = 1) -> Iterator[LocalDirectory]:
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program:
        raise Unavailable("neither valkey-server nor redis-server is on PATH; install one")
    ports = [(free_port(), free_port()) for _ in range(primaries)]
    directory = LocalDirectory(f"redis://127.0.0.1:{ports[0][0]}", [], [])
    with ExitStack() as stack:
        for port, bus in ports:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvd-"))
            options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
            if primaries > 1:
                options += ["--cluster-enabled", "yes", "--cluster-port", str(bus)]
            process = stack.enter_context(
                subprocess.Popen([program, *options], stdout=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
            directory.processes.append(process)
            directory.clients.append(stack.enter_context(redis.Redis("127.0.0.1", port)))
            wait_for(directory.clients[-1].ping, program)
        if primaries > 1:
            _join(directory.clients, ports)
        yield directory


def _join(clients: list[Any], ports: list[tuple[int, int]]) -> None:
    for i, client in enumerate(clients):
        first, stop = (16384 * n // len(clients) for n in (i, i + 1))
        client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, stop - 1)
        client.execute_command("CLUSTER", "MEET", "127.0.0.1", *ports[0])
    wait_for(
        lambda: all(c.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for c in clients),
        "the cluster to form",
    )
