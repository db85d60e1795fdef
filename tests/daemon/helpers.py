"""What the tests of the daemon's life share."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

import kvd
from tests import oracle
from tests.daemons import Daemon, wait_until

BLOCK_BYTES = 2 * 2 * 4 * 2 * 32 * 4


def small_model(name):
    return kvd.Model(name, block_tokens=4, layers=2, kv_heads=2, head_dim=32, dtype=torch.float32)


def kv_of(blocks, seed=0):
    return oracle.whole_kv(2, 4 * blocks, 2, 32, seed=seed)


def store(client, name, blocks=3):
    """Returns the keys."""
    return oracle.put_all(client, [oracle.Worker(small_model(name))], kv_of(blocks))


def is_served(client, name, blocks=3):
    return oracle.all_read(client, [oracle.Worker(small_model(name), "KBHND")], kv_of(blocks))


def run_kvd(*arguments, env=None):
    command = [sys.executable, "-m", "kvd", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))


def torture(module, path, rounds):
    """What a program of this folder prints after so many rounds on a pool file."""
    command = [sys.executable, "-m", f"tests.daemon.{module}", path, str(rounds), "1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(**flags):
    """The exit status and the error of a daemon that must not start."""
    with Daemon(start=False, **flags) as daemon:
        daemon.launch()
        status = daemon.process.wait(200)
        errors = [line for line in daemon.log.splitlines() if "Z info: " not in line]
        assert len(errors) == 1, daemon.log
        assert "Traceback" not in errors[0]
        return status, errors[0]


def healthz(daemon):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        page = opener.open(f"http://{daemon.flags['metrics_listen']}/healthz", timeout=60)
    except urllib.error.HTTPError as error:
        page = error
    with page:
        return page.status, page.read().decode().strip()


@contextmanager
def memory_folder():
    with tempfile.TemporaryDirectory(prefix="kvd-", dir="/dev/shm") as folder:
        yield Path(folder)


def tree(root, files):
    """Write a stand-in for /proc or /sys under `root`."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def in_own_mounts(script):
    """A prefix that runs a shell script first, in mount and network namespaces of its own."""
    unshare = ["unshare", "--mount", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    return [*unshare, "sh", "-ec", f'{script}\nexec "$@"', "sh"]


def with_memory(folder, total_mib, available_mib):
    """A line for `in_own_mounts`, after which the host seems to have this much."""
    text = f"MemTotal: {total_mib << 10} kB\nMemAvailable: {available_mib << 10} kB\n"
    (folder / "meminfo").write_text(text)
    return f"mount --bind {folder}/meminfo /proc/meminfo"


class Systemd:
    """The manager's end of sd_notify(3), with an fd store."""

    def __init__(self, address):
        self.lines, self.fds = [], []
        self.env = {"NOTIFY_SOCKET": str(address)}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(address).replace("@", "\0", 1))
        self._thread = threading.Thread(target=self._listen)
        self._thread.start()

    def wait_for(self, line, count=1):
        wait_until(lambda: self.lines.count(line) >= count, line)

    def hand_back(self):
        """A prefix that passes the stored descriptor on, as to a restarted service."""
        (fd,) = self.fds
        variables = "LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=pool"
        return ["sh", "-c", f'{variables} exec "$@" 3<>/proc/{os.getpid()}/fd/{fd}', "sh"]

    def _listen(self):
        while (message := socket.recv_fds(self._socket, 4096, 4))[0]:
            lines = message[0].decode().split("\n")
            if "FDSTORE=1" in lines and "FDNAME=pool" in lines:
                self.fds += message[1]
            if "FDSTOREREMOVE=1" in lines and "FDNAME=pool" in lines:
                self._empty()
            self.lines += lines

    def _empty(self):
        while self.fds:
            os.close(self.fds.pop())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)
        self._thread.join()
        self._socket.close()
        self._empty()
