"""Real daemon processes for tests."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc

from kvd.bench.ports import free_port
from kvd.bench.scrape import scrape
from kvd.v1 import kvd_pb2, kvd_pb2_grpc


def wait_until(condition, what="the condition", timeout=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return value


class Daemon:
    """`kvd serve`, with keywords as flags: Daemon(pool_size="8MiB"). `prefix` wraps the command."""

    def __init__(self, *, env=None, prefix=(), start=True, **flags):
        self.folder = Path(tempfile.mkdtemp(prefix="kvd-"))
        defaults = {
            "socket": self.folder / "kvd.sock",
            "pool_size": "64MiB",
            "metrics_listen": f"127.0.0.1:{free_port()}",
        }
        self.flags = defaults | flags
        self.socket = str(self.flags["socket"])
        self.env, self.prefix = env or {}, list(prefix)
        self.process = None
        if start:
            try:
                self.start()
            except BaseException:
                self.close()
                raise

    def launch(self):
        """Start the process, and do not wait for it."""
        flags = [f"--{k.replace('_', '-')}={v}" for k, v in self.flags.items() if v is not None]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [*self.prefix, sys.executable, "-m", "kvd", "serve", *flags],
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def start(self):
        self.launch()
        self.wait_ready()

    def wait_ready(self):
        def listening():
            assert self.process.poll() is None, f"the daemon ended:\n{self.log}"
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(self.socket) == 0

        wait_until(listening, "the daemon's socket", timeout=200)

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(number)
        self.resume()
        return self.process.wait(60)

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self):
        self.kill()
        self.start()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        tasks = Path(f"/proc/{self.process.pid}/task")
        wait_until(
            lambda: all("\nState:\tT" in (task / "status").read_text() for task in tasks.iterdir())
        )

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    @property
    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def channel(self):
        return grpc.insecure_channel(
            f"unix:{self.socket}",
            [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)],
        )

    def call(self, method, request):
        with self.channel() as channel:
            return getattr(kvd_pb2_grpc.KvdStub(channel), method)(request, timeout=60)

    def status(self):
        return self.call("Status", kvd_pb2.StatusRequest())

    def clear(self):
        self.call("Clear", kvd_pb2.ClearRequest())

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return scrape(f"http://{self.flags['metrics_listen']}", name, labels)

    def close(self):
        if self.process:
            self.kill()
        late = re.findall("the warm-up left out.*", self.log) if self.process else []
        shutil.rmtree(self.folder, ignore_errors=True)
        assert not late, f"call these in kvd/daemon/warmup.py or kvd/disk/warmup.py: {late}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
