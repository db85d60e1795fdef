"""NIXL's real LIBFABRIC back end, on libfabric's TCP provider, which does not start on loopback."""

import shutil
import subprocess
import sys

import pytest

from tests.peer.network import network
from tests.peer.nodes import Blocks, Node

# The back end links against these, and calls none of them for host memory.
DRIVER = "int cuCtxSetCurrent, cuDeviceGetPCIBusId, cuPointerGetAttributes;"
MISSING = "from kvd.peer.nixl import libfabric; print(libfabric.missing(), end='')"


def test_a_start_is_refused_with_what_is_missing(tmp_path):
    (tmp_path / "libfabric.so.1").touch()
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    with Node(peer_transport="LIBFABRIC", env=env, start=False) as node:
        node.launch()
        assert node.process.wait(200) and "cannot load libfabric.so.1" in node.log


def test_pulls_use_it_where_both_nodes_have_it(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    build = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("FI_PROVIDER", "tcp")
    if problem := subprocess.check_output([sys.executable, "-c", MISSING], text=True):
        pytest.skip(problem)
    with network(60, peer_transport="LIBFABRIC") as net:
        for taker in (net.reader, net.other):
            for blocks in (Blocks(9, kib=1024), Blocks(3000, kib=4)):
                ticket = net.source.offer(blocks)
                blocks.keys, blocks.data = blocks.keys[::-1], blocks.data[::-1]  # for short runs
                assert taker.fetches(blocks, ticket)
                net.source.client.release(ticket)
        assert "NIXL uses LIBFABRIC" in net.reader.log and "NIXL uses TCP" not in net.reader.log
        assert "LIBFABRIC" not in net.other.log
        for node in net.nodes:
            node.check_health()
            assert node.stop() == 0
