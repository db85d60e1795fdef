"""Which RDMA ports count, on a host whose sysfs is made up as the kernel lays it out."""

import os
from unittest import mock

import pytest

from kvd.cli.peer_checks import describe_libfabric, describe_rdma
from kvd.peer.nixl import libfabric, rdma, ucx
from kvd.peer.settings import PeerSettings
from kvd.peer.transports import Transports


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Adds a device with one port to the host."""

    def add(name, state="4: ACTIVE", driver="mlx5_core", has_file=True):
        device = tmp_path / "sys/class/infiniband" / name
        verbs = f"uverbs{len(list(device.parent.glob('*')))}"
        files = {
            device / "ports/1/state": state,
            tmp_path / "sys/class/infiniband_verbs" / verbs / "ibdev": name,
        }
        if has_file:
            files[tmp_path / "dev/infiniband" / verbs] = ""
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
        (device / "device").mkdir()
        (device / "device/driver").symlink_to(tmp_path / "sys/bus/pci/drivers" / driver)

    monkeypatch.setattr(rdma, "_ROOT", tmp_path)
    others = {name: value for name, value in os.environ.items() if not name.startswith("UCX_")}
    with mock.patch.dict(os.environ, others, clear=True):
        yield add


def test_ports_that_are_down_or_hidden_leave_a_node_on_tcp(add):
    add("mlx5_0", "1: DOWN")
    add("mlx5_1", "2: INIT")
    add("mlx5_2", has_file=False)
    assert ucx.Ucx("").rdma_devices("eth0") == []
    level, found, _ = describe_rdma(rdma.rdma_ports(None))
    assert level == "note" and "pulls use TCP" in found
    assert "mlx5_0:1 is down" in found and "mlx5_2:1 has no file" in found

    add("mlx5_3")
    level, found, _ = describe_rdma(rdma.rdma_ports(None))
    assert level == "ok" and "pulls use RDMA on mlx5_3:1\n" in found


@pytest.mark.parametrize(
    ("variables", "used"),
    [
        ({}, ["a:1", "b:1"]),
        ({"UCX_NET_DEVICES": "all", "UCX_TLS": "rc_x,tcp"}, ["a:1", "b:1"]),
        ({"UCX_NET_DEVICES": "eth0,b:1"}, ["b:1"]),
        ({"UCX_NET_DEVICES": "^b:1"}, ["a:1"]),
        ({"UCX_NET_DEVICES": "eth0"}, []),
        ({"UCX_TLS": "tcp,cuda_copy"}, []),
        ({"UCX_TLS": "^sm,ib"}, []),
    ],
)
def test_the_operators_variables_choose_among_the_ports(add, variables, used):
    add("a")
    add("b")
    os.environ.update(variables)
    made = ucx.Ucx("")
    assert (made.rdma_devices("eth0"), made.rdma_devices("lo")) == (used, [])


@pytest.mark.parametrize(
    ("driver", "transport", "lacking", "is_chosen", "level"),
    [
        ("efa", "auto", "", True, "note"),
        ("efa", "auto", "libhwloc.so.15", False, "warn"),
        ("efa", "UCX", "", False, "warn"),
        ("efa", "LIBFABRIC", "libfabric.so.1", True, "FAIL"),
        ("mlx5_core", "LIBFABRIC", "", True, "warn"),
        ("mlx5_core", "auto", "", False, None),
    ],
)
def test_efa_takes_libfabric_if_that_loads(
    add, monkeypatch, driver, transport, lacking, is_chosen, level
):
    add("rdmap16s27", driver=driver)
    monkeypatch.setattr(libfabric, "_loads", lambda library: library != lacking)
    monkeypatch.setattr(libfabric, "bindings", lambda: mock.Mock(__name__="nixl_cu13._bindings"))
    transports = Transports(PeerSettings(peer_transport=transport), None, None)
    assert transports.prefers_libfabric(is_loopback=False) == is_chosen
    if level:
        finding = describe_libfabric(rdma.rdma_ports(None), transport)
        assert finding.level.lower() == level.lower() and lacking in finding.found


@pytest.mark.parametrize(
    ("count", "own", "rails"), [(0, None, "2"), (4, None, "4"), (32, None, "8"), (4, "1", "1")]
)
def test_a_write_may_use_more_than_two_nics(add, monkeypatch, count, own, rails):
    monkeypatch.setattr(ucx, "bindings", mock.Mock())
    if own:
        os.environ["UCX_MAX_RMA_RAILS"] = own
    names = [f"mlx5_{i}:1" for i in range(count)]
    ucx.Ucx("").new_agent("eth0", 0, 0, names)
    assert os.environ["UCX_MAX_RMA_RAILS"] == rails
    assert os.environ["UCX_NET_DEVICES"].split(",") == ["eth0", *names]
