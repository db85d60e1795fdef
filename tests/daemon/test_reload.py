"""SIGHUP, to real daemons whose file is edited."""

import json
import re
import signal
from contextlib import ExitStack

import pytest

import kvd
from kvd.daemon import reload
from kvd.daemon.config.settings import Settings
from tests.daemons import wait_until
from tests.peer.certificates import tls_files
from tests.peer.nodes import Blocks, Node


def write(node, **settings):
    lines = [f"{name} = {json.dumps(str(value))}\n" for name, value in settings.items()]
    node.flags["config"].write_text("".join(lines))


def reports(node):
    return re.findall(r"Z (\w+: (?:reloaded|the reload) .*)\n", node.log)


def hang_up(node):
    """The line with which the daemon answers."""
    before = len(reports(node))
    node.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: reports(node)[before:], "the reload")[0]


def reloaded(node, **settings):
    write(node, **settings)
    return hang_up(node)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return tls_files(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def pair(tmp_path_factory, tls):
    """A source and a reader, each of which had a SIGHUP while it started."""
    with ExitStack() as stack:
        files = [tmp_path_factory.mktemp("config") / "kvd.toml" for _ in range(2)]
        nodes = [stack.enter_context(Node(start=False, config=file)) for file in files]
        for node in nodes:
            write(node, **tls)
            node.launch()
        for node in nodes:
            wait_until(lambda n=node: "info: " in n.log, "a first line", timeout=200)
            node.process.send_signal(signal.SIGHUP)
        for node in nodes:
            node.wait_ready()
            wait_until(lambda n=node: reports(n), "the reload")
        yield nodes
        for node in nodes:
            node.check_health()
            assert node.stop() == 0


@pytest.fixture
def nodes(pair, tls):
    yield pair
    for node in pair:
        reloaded(node, **tls)


def pulls(source, reader):
    blocks = Blocks(1)
    return reader.fetches(blocks, source.offer(blocks))


def test_the_allow_list_changes_on_both_sides(nodes, tls):
    assert pulls(*nodes)
    for node, whose in zip(nodes, ("the source's", "this node's"), strict=True):
        assert reloaded(node, **tls, peer_allow="127.0.0.2").startswith("info: reloaded peer_allow")
        with pytest.raises(kvd.PullFailed, match=f"{whose} allow-list"):
            pulls(*nodes)
        reloaded(node, **tls)
        assert pulls(*nodes)


def test_certificates_change_to_other_files(nodes, tmp_path):
    source, reader = nodes
    assert pulls(source, reader)
    new = tls_files(tmp_path)
    assert "peer_tls_cert, peer_tls_key, peer_tls_ca" in reloaded(reader, **new)
    with pytest.raises(kvd.PullFailed, match="TLS"):
        pulls(source, reader)
    reloaded(source, **new)
    assert pulls(source, reader)


def test_the_log_level_changes_and_what_needs_a_restart_is_named_each_time(nodes, tls):
    source, reader = nodes
    more = {"log_level": "warning", "lease_limit": 0.5, "directory": "redis://:sesame@127.0.0.1:1"}
    for changed in ("log_level", "no setting"):
        assert reloaded(source, **tls, **more) == (
            f"warning: reloaded {changed}, and read the certificates; "
            "a restart is needed for lease_limit, directory"
        )
    before = source.log
    with pytest.raises(kvd.PullFailed, match="lease has ended"):  # which the source logs as info
        reader.pull(Blocks(1), f"kvd1.{'0' * 32}@{source.address}").result(60)
    assert source.log == before and "sesame" not in before


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"log_levle": "debug"}, "did you mean log_level"),
        ({"copy_threads": "many"}, "whole number"),
        ({"peer_allow": "nodes"}, "give networks"),
        ({"peer_tls_key": __file__}, "give a PEM"),
        ({"directory": "localhost"}, "malformed"),
        ({"not toml": ""}, "is not TOML"),
    ],
)
def test_a_bad_file_changes_nothing(nodes, tls, fault, cause):
    report = reloaded(nodes[0], **tls | {"peer_allow": "127.0.0.2"} | fault)
    assert (
        report.startswith("error: the reload failed, and nothing has changed") and cause in report
    )
    assert pulls(*nodes)


def test_a_file_that_is_gone_changes_nothing(nodes):
    nodes[0].flags["config"].unlink()
    assert "cannot read" in hang_up(nodes[0])
    assert pulls(*nodes)


def test_tls_stays_on_until_a_restart(nodes):
    assert reloaded(nodes[0]).endswith("needed for peer_tls_cert, peer_tls_key, peer_tls_ca")
    assert pulls(*nodes)


def test_an_allow_list_that_was_meant_for_tls_waits_for_it(tls):
    wanted = Settings(peer_allow="10.0.0.0/8", **{name: str(path) for name, path in tls.items()})
    _, fitted, access = reload._read(lambda: wanted, Settings())
    assert fitted == Settings() and access.allowed.only_loopback
