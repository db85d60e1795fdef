"""What can be checked of the unit without booting. in_guest.py runs it."""

import re
import shlex
import signal
import subprocess

import pytest

from tests.deploy.programs import DEPLOY, run

SYSTEMD = DEPLOY / "systemd"


@pytest.fixture(params=["", "cuda", "rdma", "cuda rdma disk"])
def unit(request, tmp_path):
    """The unit with some drop-ins, and a command that exists here."""
    text = (SYSTEMD / "kvd.service").read_text()
    (tmp_path / "kvd.service").write_text(text.replace("/usr/local/bin/kvd", "/bin/true"))
    (tmp_path / "kvd.service.d").mkdir()
    for name in request.param.split():
        text = (SYSTEMD / f"{name}.conf").read_text().replace("/usr/local/bin/kvd", "/bin/true")
        (tmp_path / f"kvd.service.d/{name}.conf").write_text(text)
    return tmp_path / "kvd.service"


def test_systemd_understands_every_line(unit):
    # It only warns of a key that it does not know, and speaks of the host's own units too.
    assert "kvd" not in run("systemd-analyze", "verify", unit)


def test_reload_sends_the_daemon_a_hangup():
    (line,) = re.findall("^ExecReload=(.*)", (SYSTEMD / "kvd.service").read_text(), re.M)
    command = ["env", "--default-signal=HUP", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as main:
        main.stdout.readline()  # until then, it may still ignore the signal, as under nohup
        subprocess.run(shlex.split(line.replace("${MAINPID}", str(main.pid))), check=True)
        assert main.wait(60) == -signal.SIGHUP


def test_exposure_is_2_5_or_better(unit):
    report = run("systemd-analyze", "security", "--offline=true", unit)
    assert float(re.search(r"exposure level for kvd.service: ([\d.]+)", report)[1]) <= 2.5
    # This shows that the drop-ins were read.
    opened = any(unit.with_name("kvd.service.d").iterdir())
    assert ("potentially has access to hardware devices" in report) == opened


def test_the_unit_allows_the_disks_system_calls():
    def calls(name):
        if not name.startswith("@"):
            return {name}
        members = re.findall(r"^ +([@\w-]+)$", run("systemd-analyze", "syscall-filter", name), re.M)
        return set().union(*map(calls, members))

    unit = (SYSTEMD / "kvd.service").read_text()
    allowed, denied = re.findall(r"^SystemCallFilter=~?(.*)", unit, re.M)
    needed = "fallocate fchmod fdatasync flock fstatfs fsync ftruncate mkdir preadv pwritev statx"
    assert set(needed.split()) <= calls(allowed) - calls(denied)


def test_the_units_user_and_group_get_made(tmp_path):
    (tmp_path / "etc").mkdir()
    plan = run("systemd-sysusers", "--dry-run", f"--root={tmp_path}", SYSTEMD / "sysusers.conf")
    text = (SYSTEMD / "kvd.service").read_text()
    for key in ("User", "Group"):
        name = re.search(f"^{key}=(.*)", text, re.M)[1]
        assert f"Creating {key.lower()} '{name}'" in plan
