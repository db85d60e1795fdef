"""A worker and a daemon that share one directory and nothing else, as two pods do."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.daemons import Daemon
from tests.deploy.engine import Engine

GROUP, USER = 61947, 61000
CONTAINER = ["unshare", "--pid", "--ipc", "--uts", "--net", "--mount-proc", "--kill-child"]


def as_user(*groups):
    # The interpreter and the checkout may lie in root's home. Reading any file is all that the
    # capability allows: connecting to a socket takes the right to write to it.
    return [
        *["setpriv", f"--reuid={USER}", f"--regid={USER}", "--pdeathsig=keep"],
        f"--groups={','.join(map(str, (USER, *groups)))}",
        *["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"],
    ]


@pytest.fixture(scope="module")
def contained():
    if not (shutil.which("unshare") and shutil.which("setpriv")):
        pytest.skip("unshare and setpriv are missing: apt-get install util-linux")
    if subprocess.run([*CONTAINER, *as_user(), "true"]).returncode:
        pytest.skip("making namespaces and changing user need root")
    prefix = ["setpriv", f"--regid={GROUP}", "--clear-groups", *CONTAINER]
    with Daemon(prefix=prefix, metrics_listen="off") as daemon:
        yield daemon


def test_a_worker_in_another_container_is_served_across_a_restart(contained):
    mount = ["sh", "-c", 'mount --bind -o ro "$0" /mnt && exec "$@"', contained.folder]
    with Engine("/mnt/kvd.sock", [*CONTAINER, *mount, *as_user(GROUP)]) as engine:
        # Each is process 1 of its own namespace, so a PID tells neither anything.
        identity = engine.ask("whoami")
        assert identity.startswith(f"uid {USER} pid 1 ")
        assert os.readlink("/proc/self/ns/ipc") not in identity
        assert engine.ask("paths") == "shared staged"
        assert engine.ask("put", 1) == "stored"
        assert engine.ask("get", 1) == "right bytes"

        contained.kill()
        # The wrapper's end is not yet the daemon's.
        subprocess.run(["flock", f"{contained.socket}.lock", "true"], check=True, timeout=60)
        contained.start()
        assert engine.ask("put", 2) == "stored"
        assert engine.ask("get", 2) == "right bytes"


def test_only_the_group_may_use_the_socket(contained):
    def status(*groups):
        command = [sys.executable, "-m", "kvd", "status", "--socket", contained.socket]
        return subprocess.run([*as_user(*groups), *command], capture_output=True, text=True)

    assert status(GROUP).returncode == 0
    refused = status()
    assert refused.returncode == 1 and "group" in refused.stderr
