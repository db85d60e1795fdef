"""The interface on which a node that only reads makes its agent at start."""

from ipaddress import ip_address

import pytest

from kvd.peer import addresses


def test_loopback_is_among_the_nodes_addresses():
    assert ("lo", ip_address("127.0.0.1")) in addresses.own_addresses()
    assert addresses.interface_towards(ip_address("127.0.0.1")) == "lo"


@pytest.mark.parametrize(
    ("allowed", "interface"),
    [
        ("10.0.0.0/16 127.0.0.0/8", "eth1"),
        ("10.0.0.0/16 fd00::/64", "eth1"),
        ("127.0.0.0/8", None),
        ("10.1.0.0/16", None),
        ("0.0.0.0/0", None),  # a guess could open data ports to the wrong network
    ],
)
def test_only_a_sole_interface_among_the_peers_is_chosen(monkeypatch, allowed, interface):
    own = [("lo", "127.0.0.1"), ("eth0", "192.0.2.5"), ("eth1", "10.0.0.5"), ("eth1", "fd00::5")]
    monkeypatch.setattr(addresses, "own_addresses", lambda: [(n, ip_address(a)) for n, a in own])
    assert addresses.AllowList(allowed.split()).own_interface() == interface
