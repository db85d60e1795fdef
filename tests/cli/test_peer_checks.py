"""kvd doctor tries the peer port and the directory."""

import re
import socket

import pytest

from kvd.cli.peer_checks import check_directory, check_peer_port
from kvd.daemon.config.settings import Settings
from tests.daemon.helpers import run_kvd
from tests.daemons import Daemon, free_port
from tests.peer.certificates import tls_files
from tests.peer.directory.servers import Sentinel, Server


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """A daemon with TLS, which is not on its own allow-list, and its settings."""
    flags = {name: str(path) for name, path in tls_files(tmp_path_factory.mktemp("tls")).items()}
    flags |= {"peer_listen": f"127.0.0.1:{free_port()}", "peer_allow": "127.0.0.2"}
    with Daemon(**flags) as daemon:
        yield daemon, flags


def test_doctor_fails_while_the_directory_is_down(peer):
    daemon, flags = peer
    env = {f"KVD_{name.upper()}": value for name, value in flags.items()}
    url = f"redis://127.0.0.1:{free_port()}"
    done = run_kvd("doctor", "--socket", daemon.socket, "--directory", url, env=env)
    assert (done.returncode, done.stderr) == (1, "")
    assert re.findall(r"^FAIL +(\w+)", done.stdout, re.M) == ["directory"]
    assert f"ok    peer port   {flags['peer_listen']} answers, with TLS" in done.stdout


def test_doctor_without_the_settings_takes_the_daemon_s_word():
    address, url = f"127.0.0.1:{free_port()}", f"redis://127.0.0.1:{free_port()}"
    with Daemon(peer_listen=address, directory=url) as daemon:
        done = run_kvd("doctor", "--socket", daemon.socket)
    assert done.returncode == 1
    assert re.findall(r"^FAIL +(\w+)", done.stdout, re.M) == ["directory"]
    assert f"note  peer port   the daemon's {address} was not tried" in done.stdout


def test_a_running_daemon_must_answer_where_it_is_advertised(peer, tmp_path):
    strangers = {name: str(path) for name, path in tls_files(tmp_path).items()}
    for fault in (strangers, {"peer_advertise": f"127.0.0.1:{free_port()}"}):
        level, found, cure = check_peer_port(Settings(**peer[1] | fault), is_running=True)
        assert level == "FAIL" and "the connection failed" in found and "peer_advertise" in cure


def test_without_a_daemon_the_port_must_be_free():
    with socket.create_server(("127.0.0.1", 0)) as other:
        settings = Settings(peer_listen=f"127.0.0.1:{other.getsockname()[1]}")
        level, found, _ = check_peer_port(settings, is_running=False)
        assert level == "FAIL" and "in use" in found
    assert check_peer_port(settings, is_running=False).level == "ok"


def test_the_directory_is_tried_with_the_users_password_and_rights(monkeypatch):
    with Server(password="sesame") as server:

        def check(user, **more):
            url = server.url.replace("//", f"//{user}@")
            finding = check_directory(Settings(directory=url, **more))
            assert "sesame" not in str(finding)
            return f"{finding.level}: {finding.found}"

        assert check(":sesame", directory_timeout=60) == f"ok: {server.url} answers"
        assert not server.keys()
        assert re.match("FAIL.*refused the user or the password", check(":sesame2"))
        server.client.execute_command("ACL SETUSER few on >sesame ~* +@all -@scripting")
        assert re.match("FAIL.*NoPermission", check("few:sesame"))
        server.pause()
        monkeypatch.setattr("kvd.cli.peer_checks._DIRECTORY_SECONDS", 0)
        assert re.match("FAIL.*did not answer", check(":sesame", directory_timeout=0.1))


def test_a_sentinel_is_named():
    with Sentinel() as sentinel:
        level, found, cure = check_directory(Settings(directory=sentinel.url))
    assert level == "FAIL" and "it is a Sentinel" in found and "primary" in cure
