"""`vllm serve` processes on loopback, and a client for them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvd.bench.ports import free_port
from kvd.bench.scrape import scrape

# What vLLM needs to run on a CPU without binding cores, and to stay on loopback.
CPU_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
PATIENCE = 600
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def send(url: str, body: dict[str, Any] | None, headers: dict[str, str] | None = None) -> bytes:
    headers = {"Content-Type": "application/json"} | (headers or {})
    request = urllib.request.Request(url, json.dumps(body or {}).encode(), headers)
    with _OPENER.open(request, timeout=PATIENCE) as response:
        return response.read()


def post(
    url: str, body: dict[str, Any] | None = None, headers: dict[str, str] | None = None
) -> Any:
    return json.loads(send(url, body, headers) or "null")


class Process:
    """A command and its children, which all end with the `with` block."""

    def __init__(self, command: list[Any], log: Path, env: dict[str, str] | None = None) -> None:
        self.log = log
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | (env or {}),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def wait_for(self, port: int) -> None:
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    return
            time.sleep(0.1)
        raise RuntimeError(f"{self._process.args!r} did not start:\n{self.log.read_text()[-6000:]}")

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def demote_spinning_threads(self) -> None:
        """Threads that are busy while there is no work then get only a core that nobody wants."""
        spinning = self._running_threads()
        for _ in range(10):
            time.sleep(0.1)
            spinning &= self._running_threads()
        for thread in spinning:
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))

    def _running_threads(self) -> set[int]:
        running = set()
        for path in Path("/proc").glob("[0-9]*/task/*/stat"):
            with contextlib.suppress(OSError):
                state, _, group = path.read_text().rpartition(")")[2].split()[:3]
                if state == "R" and int(group) == self._process.pid:
                    running.add(int(path.parent.name))
        return running

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Server(Process):
    """It starts in the background, so that several start at once. Call `ready` before use."""

    def __init__(
        self,
        model: Any,
        connector: dict[str, Any] | None,
        log: Path,
        flags: list[Any],
        env: dict[str, str] | None = None,
        python: str = sys.executable,
    ) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
        command += ["--host", "127.0.0.1", "--port", self.port]
        if connector:
            command += ["--kv-transfer-config", json.dumps(connector)]
        own = {
            "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
        }
        super().__init__(command, log, own | (env or {}))

    def ready(self) -> "Server":
        self.wait_for(self.port)
        return self

    def complete(self, tokens: list[int], count: int, **fields: Any) -> dict[str, Any]:
        return post(f"{self.url}/v1/completions", completion(tokens, count) | fields)

    def forget(self) -> None:
        """Empty the engine's own prefix cache."""
        post(f"{self.url}/reset_prefix_cache")

    def metric(self, name: str, **labels: str) -> float:
        return scrape(self.url, name, labels, PATIENCE)


def completion(tokens: list[int], count: int) -> dict[str, Any]:
    greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": tokens, "max_tokens": count, **greedy}
