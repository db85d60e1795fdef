"""URLs, passwords and TLS, towards the directory and towards the nodes that it names."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

import kvd
from kvd.peer.directory.settings import DirectorySettings, endpoint_of, redacted
from tests import oracle
from tests.daemons import wait_until
from tests.peer.certificates import tls_files
from tests.peer.directory.daemons import KV, SHAPE, launch, pulled, wait_for_pull
from tests.peer.directory.nodes import chain, in_fleet, small_model, until
from tests.peer.directory.servers import Sentinel, Server

PASSWORD = "s3cret-word"
MODEL, KEYS = small_model("access"), chain(3)


def server_files(folder, host="127.0.0.1"):
    return tuple(map(str, tls_files(folder / "directory", host).values()))


@pytest.fixture
def password_file(tmp_path):
    (tmp_path / "password").write_text(PASSWORD + "\n")
    return tmp_path / "password"


async def share(fleet, **settings):
    source, reader = await fleet.nodes(2, **settings)
    await source.put(MODEL, KEYS)
    await reader.finds(MODEL, KEYS, source)


def test_hinted_pulls_obey_the_peer_ports_tls_and_allow_list(tmp_path, password_file, name):
    model = kvd.Model(name, block_tokens=16, **SHAPE)
    ours = tls_files(tmp_path / "nodes")
    tls = server_files(tmp_path)
    with Server("valkey-server", password=PASSWORD, tls=tls) as server, ExitStack() as stack:
        reading = {"peer_listen": None, "directory_password_file": password_file}
        source, member, *barred = launch(
            stack,
            server.url,
            {"directory_password_file": password_file} | ours,
            reading | ours,
            reading,
            reading | ours | {"peer_allow": "127.0.0.2/32"},
        )
        keys = oracle.put_all(source.client, [oracle.Worker(model)], KV)
        wait_for_pull(member, model, keys, 8)
        assert oracle.all_read(member.client, [oracle.Worker(model)], KV)
        for daemon in barred:
            wait_until(lambda d=daemon: d.metric("kvd_directory_up"), "the directory")
            assert pulled(daemon, model, keys) == 0
            assert daemon.metric("kvd_directory_lookups_total", result="found") == 1

        # A busy machine may give up on the source before it has heard the refusal.
        def refused():
            assert pulled(barred[1], model, keys) == 0
            return "allow-list" in barred[1].log

        wait_until(refused, "the refusal")
        assert not any(PASSWORD in daemon.log for daemon in (source, member, *barred))


def test_a_client_certificate_and_a_user_with_only_the_documented_rights(tmp_path, password_file):
    tls = server_files(tmp_path)
    with Server("redis-server", password="other", tls=tls, tls_auth_clients="yes") as server:
        rights = "~kvd:* +@connection +@scripting +@string +@hash +del +expire +time"
        server.client.execute_command(
            "ACL", "SETUSER", "kvd", "on", f">{PASSWORD}", *rights.split()
        )
        url = server.url.replace("//", "//kvd@") + f"&ssl_certfile={tls[0]}&ssl_keyfile={tls[1]}"
        in_fleet(url, lambda fleet: share(fleet, password_file=str(password_file)))


@pytest.mark.parametrize("fault", ["another authority", "another host"])
def test_a_directory_with_the_wrong_certificate_is_not_used(tmp_path, caplog, fault):
    tls = server_files(tmp_path, "127.0.0.1" if "authority" in fault else "127.0.0.2")

    async def scenario(fleet):
        await fleet.node()
        await until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text, "a warning")
        assert not server.keys()

    with Server(tls=tls) as server:
        in_fleet(server.url.partition("?")[0] if "authority" in fault else server.url, scenario)


def test_a_wrong_password_is_explained_and_a_new_one_is_taken_up(password_file, caplog):
    async def scenario(fleet):
        await fleet.node(password_file=str(password_file))
        await until(lambda: "directory_password_file" in caplog.text, "a warning")
        password_file.write_text("the new one")
        await until(server.keys, "the node to check in")

    with Server(password="the new one") as server:
        in_fleet(server.url, scenario)
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_a_sentinel_is_refused_by_name(program, caplog):
    async def scenario(fleet):
        await fleet.node()
        await until(lambda: "it is a Sentinel" in caplog.text, "a warning")

    with Sentinel(program) as sentinel:
        in_fleet(sentinel.url, scenario)


def test_a_password_in_the_url_works_and_is_not_logged(caplog):
    caplog.set_level("INFO")
    with Server(password=PASSWORD + "@/") as server:
        in_fleet(server.url.replace("//", f"//:{PASSWORD}%40%2F@") + "/3", share)
        assert list(server.client.info("keyspace")) == ["db3"]
    assert "using the directory" in caplog.text and PASSWORD not in caplog.text


def test_a_server_that_quotes_the_password_back_does_not_get_it_logged(password_file, caplog):
    async def scenario(fleet):
        await fleet.node(url=server.url, password_file=str(password_file))
        await until(lambda: "unknown command" in caplog.text, "a warning")

    with Server(rename_command=("AUTH", "")) as server:
        in_fleet(server.url, scenario)
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("url", "more", "cure"),
    [
        ("localhost:6379", {}, "redis://"),
        (f"http://:{PASSWORD}@localhost", {}, "redis://"),
        (f"redis://:{PASSWORD}", {}, "redis://"),
        (f"redis://u:1/{PASSWORD}@localhost", {}, "redis://"),
        (f"redis://u:1#{PASSWORD}@localhost", {}, "redis://"),
        (f"redis+sentinel://:{PASSWORD}@localhost:26379/main", {}, "not support Sentinel"),
        ("sentinel://localhost:26379,localhost:26380", {}, "not support Sentinel"),
        ("redis://localhost:70000", {}, "redis://"),
        (f"redis://localhost?password={PASSWORD}", {}, "takes none"),
        ("rediss://localhost?ssl_cert_reqs=none", {}, "ssl_ca_certs"),
        ("rediss://localhost?ssl_ca_certs=/no/such/file", {}, "check the path"),
        ("redis://localhost", {"directory_password_file": "/no/such/file"}, "check the path"),
        ("redis://localhost", {"directory_password_file": "/dev/null"}, "write the password"),
        (f"redis://:{PASSWORD}@localhost", {"directory_password_file": "x"}, "out of the URL"),
        ("redis://localhost", {"directory_ttl": 0}, "2 to 86400"),
        ("redis://localhost", {"directory_timeout": float("nan")}, "above 0"),
    ],
)
def test_a_bad_setting_names_its_cure_and_no_password(url, more, cure):
    settings = DirectorySettings(directory=url, **more)
    with pytest.raises(kvd.InvalidRequest, match=cure) as caught:
        endpoint_of(settings)
    assert PASSWORD not in str(caught.value) + repr(settings)


def test_a_url_is_shown_without_its_secrets():
    assert redacted("rediss://u:a@b@[::1]:7/2?ssl_keyfile=k") == "rediss://[::1]:7/2"


def test_a_daemon_without_a_directory_does_not_load_redis():
    code = "import sys, kvd.daemon.server; sys.exit('redis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
