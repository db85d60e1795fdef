"""What each command, and a client without tensors, loads. Each runs in a process of its own."""

import os
import re
import subprocess
import sys

import pytest

from tests.daemon.helpers import is_served, run_kvd, store
from tests.daemons import Daemon, free_port

# Python then names each module on stderr as it imports it.
TRACED = {"PYTHONPROFILEIMPORTTIME": "1"}

CLIENT = """
import sys
from kvd import *

model = Model(sys.argv[2], block_tokens=4, layers=2, kv_heads=2, head_dim=32, dtype="float32")
keys = model.keys(range(12))
with connect(sys.argv[1], timeout=60) as client:
    with client.lease(model, keys, shard=Shard(tp=(0, 2))) as lease:
        lease.renew()
        pulled = client.pull(model, keys, lease.ticket).result(60)
        client.release(pulled.ticket)
    print(client.lookup(model, keys), lease.count, pulled.count, client.remove(model, keys))
"""


def imported(stderr):
    """The modules that were imported, and the packages that they are in."""
    names = [name.split(".") for name in re.findall(r"^import time:.*\| +(\S+)$", stderr, re.M)]
    return {".".join(parts[: end + 1]) for parts in names for end in range(len(parts))}


@pytest.fixture(scope="module")
def daemon():
    with Daemon(env=TRACED, peer_listen=f"127.0.0.1:{free_port()}") as running:
        yield running


def test_serve_loads_no_torch(daemon, client, name):
    store(client, name)
    assert is_served(client, name)
    assert imported(daemon.log) & {"llvmlite", "torch"} == {"llvmlite"}


@pytest.mark.parametrize("command", ["status", "clear"])
def test_a_command_that_only_calls_the_daemon_loads_nothing_slow(daemon, command):
    done = run_kvd(command, "--socket", daemon.socket, env=TRACED)
    assert done.returncode == 0, done.stderr
    slow = {"torch", "numba", "pydantic", "uvloop", "prometheus_client", "kvd.daemon"}
    assert imported(done.stderr) & {"grpc", *slow} == {"grpc"}


def test_doctor_loads_no_torch(daemon):
    done = run_kvd("doctor", "--socket", daemon.socket, env=TRACED)
    assert done.returncode == 0, done.stdout
    assert imported(done.stderr) & {"grpc", "torch"} == {"grpc"}


def test_a_client_without_tensors_loads_no_torch(daemon, client, name):
    store(client, name)
    command = [sys.executable, "-c", CLIENT, daemon.socket, name]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | TRACED)
    assert done.stdout == "3 3 3 3\n", done.stderr[-2000:]
    assert imported(done.stderr) & {"grpc", "torch", "numba", "pydantic", "kvd.daemon"} == {"grpc"}
