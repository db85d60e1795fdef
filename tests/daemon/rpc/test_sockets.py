"""The daemon takes a socket's path only if nothing else has it."""

import os
import socket

import pytest

import kvd
from kvd.daemon.rpc.sockets import SocketPath


def test_a_file_in_the_way_is_left_alone(tmp_path):
    (tmp_path / "kvd.sock").write_text("notes")
    with pytest.raises(kvd.InvalidRequest, match="not a socket"):
        SocketPath(str(tmp_path / "kvd.sock"))
    assert (tmp_path / "kvd.sock").read_text() == "notes"


def test_a_live_socket_is_left_alone_even_without_its_lock_and_a_dead_one_goes(tmp_path):
    path = tmp_path / "kvd.sock"
    with socket.create_server(str(path), family=socket.AF_UNIX):
        with pytest.raises(kvd.Unavailable, match="already serving"):
            SocketPath(str(path))
        assert path.is_socket()
    (tmp_path / "kvd.sock.lock").unlink()
    SocketPath(str(path))
    assert not path.exists()


def test_a_group_that_the_daemon_is_not_in_is_refused_and_leaves_no_folder(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "chown", refuse)  # as for any user but root
    with pytest.raises(kvd.InvalidRequest, match=r"group 9481 of \[tenants.red\].*a member"):
        SocketPath(str(tmp_path / "red/kvd.sock"), "red", 9481)
    assert not os.listdir(tmp_path)
