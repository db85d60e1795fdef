"""What systemd is told, as sd_notify(3) gives it."""

import os
import socket

import pytest

from kvd.system import systemd


@pytest.fixture
def manager(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "notify"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(tmp_path / "notify"))
        listener.setblocking(False)
        yield listener


def test_a_notice_is_one_datagram_with_no_control_message(manager):
    systemd.send("READY=1", "STATUS=serving")
    assert manager.recvmsg(4096, 4096)[:2] == (b"READY=1\nSTATUS=serving", [])


def test_the_pool_goes_to_the_fd_store(manager, tmp_path):
    with open(tmp_path / "pool", "w") as pool:
        systemd.store_pool(pool.fileno())
        text, (fd,), *_ = socket.recv_fds(manager, 4096, 4)
        assert text == b"FDSTORE=1\nFDNAME=pool\nFDPOLL=0"
        assert os.path.sameopenfile(fd, pool.fileno())
        os.close(fd)


def test_a_manager_that_is_gone_is_a_warning(manager, caplog):
    manager.close()
    systemd.send("READY=1")
    assert "systemd was not told READY=1" in caplog.text
