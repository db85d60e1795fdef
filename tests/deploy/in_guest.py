"""kvd under its real unit. scripts/test-systemd.sh runs this, in order, as root in a guest.

It installs a service and changes /etc, so it refuses to run anywhere else.
"""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.daemons import wait_until
from tests.deploy.engine import Engine
from tests.deploy.programs import fetch

SOCKET = "/run/kvd/kvd.sock"
CONFIG = Path("/etc/kvd/kvd.toml")
VARIABLES = "KVD_POOL_SIZE=64MiB"

if "systemd.unit=checks.service" not in Path("/proc/cmdline").read_text():
    pytest.skip("this runs only in the guest of scripts/test-systemd.sh", allow_module_level=True)


def sh(script):
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout.strip()


def follow(heading):
    """Run the commands under a heading of the manual. Its packages are in the guest already."""
    section = Path("docs/operations.md").read_text().split(f"# {heading}\n")[1]
    return sh("apt-get() { :; }\n" + re.search(r"```sh\n(.*?)```", section, re.S)[1])


def show(name):
    return sh(f"systemctl show kvd --value -p {name}")


def journal():
    return sh("journalctl --sync; journalctl -u kvd -o cat")


def as_user(name):
    return ["setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups"]


def drop_in(unit, text=""):
    folder = Path(f"/etc/systemd/system/{unit}.service.d")
    folder.mkdir(exist_ok=True)
    (folder / "test.conf").write_text(f"[Service]\nEnvironment={VARIABLES}\n{text}\n")
    sh("systemctl daemon-reload")


def wait_for(condition, what):
    """Slowly: each look takes the guest's one processor from the daemon."""
    return wait_until(lambda: time.sleep(3) or condition(), what, timeout=900)


def signal_and_wait(signal):
    before = show("MainPID")
    sh(f"kill -{signal} {before}")
    wait_for(
        lambda: show("MainPID") not in (before, "0") and show("SubState") == "running",
        "the next daemon",
    )


@pytest.fixture(scope="module", autouse=True)
def service():
    drop_in("kvd")
    yield
    print(sh("journalctl --sync; journalctl -u kvd -u kvd-b -o short-monotonic -n 150"))


@pytest.fixture(scope="module")
def engine():
    """One process, attached from the first restart to the last."""
    sh("usermod -aG kvd engine")
    with Engine(SOCKET, as_user("engine")) as running:
        assert running.ask("put", 1) == "stored"
        yield running


def test_start_returns_when_the_socket_answers():
    follow("Start the service")
    assert Path(SOCKET).is_socket()
    assert (show("SubState"), show("NRestarts")) == ("running", "0")
    assert show("StatusText")
    process = Path(f"/proc/{show('MainPID')}/status").read_text()
    assert f"Uid:\t{sh('id -u kvd')}\t" in process
    assert "Seccomp:\t2" in process and "CapBnd:\t0000000000000000" in process
    assert not Path("/var/cache/kvd/machine-code").exists(), "the wheel had all of it"


def test_a_member_of_the_group_is_served(engine):
    assert engine.ask("paths") == "shared staged"
    assert engine.ask("get", 1) == "right bytes"
    assert engine.ask("get", 2) == "Miss"


def test_a_stranger_is_not():
    done = subprocess.run([*as_user("stranger"), "kvd", "status"], capture_output=True, text=True)
    assert done.returncode == 1 and "group" in done.stderr, done


def test_a_restart_keeps_the_cache_and_the_directory(engine):
    held = os.open("/run/kvd", os.O_PATH)  # as a container's mount holds it
    sh("systemctl restart kvd")
    assert "kvd.sock" in os.listdir(f"/proc/self/fd/{held}")
    assert show("NFileDescriptorStore") == "1"
    assert "Failed with result" not in journal()
    assert engine.ask("get", 1) == "right bytes"


def test_sigkill_keeps_the_cache(engine):
    assert engine.ask("put", 2) == "stored"
    signal_and_wait("KILL")
    assert [engine.ask("get", seed) for seed in (1, 2)] == ["right bytes"] * 2


def test_the_watchdog_replaces_a_frozen_daemon(engine):
    assert "Watchdog timeout" not in journal()
    signal_and_wait("STOP")
    assert "Watchdog timeout" in journal()
    assert engine.ask("get", 1) == "right bytes"


def test_a_mistake_in_the_configuration_does_not_cost_the_cache(engine):
    good = CONFIG.read_text()
    CONFIG.write_text(good + 'pool_sise = "1GiB"\n')
    assert subprocess.run(["systemctl", "restart", "kvd"]).returncode != 0
    assert "pool_sise" in journal()
    CONFIG.write_text(good)
    wait_for(lambda: show("SubState") == "running", "the next daemon")
    assert engine.ask("get", 1) == "right bytes"


def test_prometheus_scrapes_it():
    follow("Scrape it")

    def scraped():
        try:
            page = fetch("http://127.0.0.1:9090/api/v1/query?query=kvd_healthy")
            return json.loads(page)["data"]["result"]
        except OSError:
            return None

    assert wait_for(scraped, "a scrape")[0]["value"][1] == "1"
    sh("systemctl stop prometheus")


def test_nixl_moves_blocks_between_two_sandboxed_daemons(engine):
    sh("cp /etc/systemd/system/kvd.service /etc/systemd/system/kvd-b.service")
    drop_in("kvd", "Environment=KVD_PEER_LISTEN=127.0.0.1:7001")
    drop_in(
        "kvd-b",
        "Environment=KVD_PEER_LISTEN=127.0.0.1:7002 KVD_METRICS_LISTEN=off\n"
        "ExecStart=\nExecStart=/usr/local/bin/kvd serve --socket /run/kvd/b.sock",
    )
    sh("systemctl restart kvd; systemctl start kvd-b")
    assert engine.ask("send", 1, "/run/kvd/b.sock") == "right bytes"
    sh("systemctl stop kvd-b")


def test_it_starts_with_the_drop_ins_for_devices(engine):
    follow("GPUs and RDMA")
    assert show("PrivateDevices") == "no"
    assert engine.ask("get", 1) == "right bytes"


def test_stop_gives_the_memory_back_and_keeps_the_directory(engine):
    sh("systemctl stop kvd")
    assert (show("Result"), show("NFileDescriptorStore")) == ("success", "0")
    assert Path("/run/kvd").is_dir() and not Path(SOCKET).exists()
    sh("systemctl start kvd")
    assert engine.ask("get", 1) == "Miss"


def test_a_pool_file_outlives_a_stop(engine):
    CONFIG.write_text(CONFIG.read_text() + 'pool_file = "/dev/shm/kvd.pool"\n')
    sh("systemctl restart kvd")
    assert engine.ask("put", 3) == "stored"
    sh("systemctl stop kvd; systemctl start kvd")
    assert engine.ask("get", 3) == "right bytes"
