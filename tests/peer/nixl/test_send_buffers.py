import socket
from pathlib import Path

import pytest

from kvd.peer.nixl import send_buffers

SHRUNK = 1 << 20


@pytest.fixture
def sender(monkeypatch):
    """One end of a connection on loopback, whose buffer the kernel has sized."""
    if int(Path("/proc/sys/net/core/wmem_max").read_text()) < SHRUNK // 2:
        pytest.skip("net.core.wmem_max is too low for kvd to set a buffer's size")
    monkeypatch.delenv("UCX_TCP_SNDBUF", raising=False)
    monkeypatch.setattr(send_buffers, "_NEAR_MICROSECONDS", 10_000_000)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as end,
    ):
        assert size_of(end) != SHRUNK
        yield end


def size_of(end):
    return end.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)


def test_a_near_connection_is_shrunk_and_nothing_is_closed(sender, tmp_path):
    with (tmp_path / "file").open("wb", buffering=0) as file:
        send_buffers.shrink_near_buffers()
        assert file.write(b"open") == sender.send(b"open") == 4
    assert size_of(sender) == SHRUNK


def test_a_far_connection_keeps_its_buffer(sender, monkeypatch):
    monkeypatch.setattr(send_buffers, "_NEAR_MICROSECONDS", 1)
    send_buffers.shrink_near_buffers()
    assert size_of(sender) != SHRUNK


def test_the_operators_size_wins(sender, monkeypatch):
    monkeypatch.setenv("UCX_TCP_SNDBUF", "auto")
    send_buffers.shrink_near_buffers()
    assert size_of(sender) != SHRUNK
