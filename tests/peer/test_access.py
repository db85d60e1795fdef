"""Who may read: TLS, the allow-list, and the settings that would expose the cache."""

import socket
from contextlib import ExitStack

import grpc
import pytest

import kvd
from kvd.peer.access import Access
from kvd.peer.nixl.ucx import Ucx
from kvd.peer.settings import PeerSettings
from kvd.v1 import kvd_pb2, peer_pb2_grpc
from tests.peer.certificates import tls_files
from tests.peer.nodes import Blocks, Node, started


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A source and a reader, whose certificate has a name that all nodes share."""
    with ExitStack() as stack:
        files = tls_files(tmp_path_factory.mktemp("tls"), "kvd.test")
        flags = files | {"peer_tls_name": "kvd.test"}
        nodes = started(stack, flags, flags | {"peer_listen": None})
        yield nodes
        for node in nodes:
            node.check_health()


def release_as(node, ticket, files=None, name="kvd.test"):
    """The status with which the peer port answers a client that shows these files."""
    own = [files[flag].read_bytes() for flag in ("peer_tls_key", "peer_tls_cert")] if files else []
    credentials = grpc.ssl_channel_credentials(node.flags["peer_tls_ca"].read_bytes(), *own)
    options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(node.address, credentials, options) as channel:
        request = kvd_pb2.ReleaseRequest(ticket=ticket)
        return peer_pb2_grpc.PeerStub(channel).Release.future(request, timeout=60).code()


def test_mutual_tls_lets_in_only_the_authority_s_nodes(secure, reader, tmp_path):
    source, friend = secure
    blocks = Blocks(4)
    ticket = source.offer(blocks)
    with pytest.raises(kvd.PullFailed, match="TLS"):
        reader.pull(blocks, ticket).result(60)
    assert release_as(source, ticket) == grpc.StatusCode.UNAVAILABLE
    assert release_as(source, ticket, tls_files(tmp_path)) == grpc.StatusCode.UNAVAILABLE
    assert friend.fetches(blocks, ticket)
    assert release_as(source, ticket, source.flags) == grpc.StatusCode.OK
    with pytest.raises(kvd.PullFailed, match="lease has ended"):
        friend.pull(blocks, ticket).result(60)


def test_a_reader_with_tls_takes_nothing_from_a_source_without(secure, source):
    blocks = Blocks(1)
    with pytest.raises(kvd.PullFailed, match="TLS"):
        secure[1].pull(blocks, source.offer(blocks)).result(60)


def test_certificates_for_addresses_are_checked_and_renewed_without_a_restart(stack, tmp_path):
    files = tls_files(tmp_path, "elsewhere.test")
    source, reader = started(stack, files, files | {"peer_listen": None})
    blocks = Blocks(2)
    ticket = source.offer(blocks)
    with pytest.raises(kvd.PullFailed, match="TLS"):
        reader.pull(blocks, ticket).result(60)
    tls_files(tmp_path)
    assert reader.fetches(blocks, ticket)


def test_the_allow_list_holds_for_dialling_and_for_serving(reader):
    blocks = Blocks(1)
    with Node(peer_allow="127.0.0.2/32") as strict, socket.create_server(("127.0.0.1", 0)) as trap:
        port = trap.getsockname()[1]
        for host in ("127.0.0.1", "[::ffff:127.0.0.1]"):
            ticket = f"kvd1.{'0' * 32}@{host}:{port}"
            with pytest.raises(kvd.PullFailed, match="this node's allow-list"):
                strict.pull(blocks, ticket).result(60)
            with pytest.raises(kvd.PullFailed, match="this node's allow-list"):
                strict.client.release(ticket)
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()

        ticket = strict.offer(blocks)
        with pytest.raises(kvd.PullFailed, match="the source's allow-list"):
            reader.pull(blocks, ticket).result(60)
        with pytest.raises(kvd.PullFailed, match="the source's allow-list"):
            reader.client.release(ticket)
        assert strict.fetches(blocks, ticket)
        assert strict.stop() == 0


def test_a_peer_port_that_is_taken_stops_the_start(source):
    with Node(peer_listen=source.address, start=False) as second:
        second.launch()
        assert second.process.wait(200)
        assert "is in use" in second.log and "Traceback" not in second.log


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"peer_listen": "10.0.0.5:7477"}, "peer_trusted_network"),
        ({"peer_listen": "[::]:7477", "peer_advertise": "127.0.0.1:7477"}, "without TLS"),
        ({"peer_allow": ("10.0.0.0/8",)}, "without TLS"),
        ({"peer_listen": "0.0.0.0:7477", "peer_trusted_network": True}, "peer_advertise"),
        ({"peer_advertise": "127.0.0.1:7477"}, "set peer_listen"),
        ({"peer_listen": "7477"}, "write it as"),
        ({"peer_listen": "127.0.0.1:70000"}, "write it as"),
        ({"peer_allow": ("nodes",)}, "give networks"),
        ({"peer_tls_cert": __file__}, "needs peer_tls_cert, peer_tls_key and peer_tls_ca"),
        (dict.fromkeys(["peer_tls_cert", "peer_tls_key", "peer_tls_ca"], __file__), "give a PEM"),
        ({"peer_timeout": 0.0}, "give seconds"),
        ({"peer_max_pulls": 0}, "1 or more"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cure):
    with pytest.raises(kvd.InvalidRequest, match=cure):
        Access(PeerSettings(**settings))


@pytest.mark.parametrize("ports", ["7480", "7490-7480", "0-100", "many"])
def test_too_few_data_ports_are_refused(ports):
    with pytest.raises(kvd.InvalidRequest, match="peer_data_ports"):
        Ucx(ports)
