"""Other nodes' addresses: how they are written, which are allowed, and the way to them."""

import ctypes
import ipaddress
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple

from kvd.errors import InvalidRequest, PullFailed

Host = ipaddress.IPv4Address | ipaddress.IPv6Address


class Address(NamedTuple):
    """A peer port."""

    host: Host
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if self.host.version == 6 else self.host
        return f"{host}:{self.port}"


def split_address(text: str) -> tuple[str, int]:
    """The name and port of HOST:PORT. Raises ValueError for other text."""
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", text, re.ASCII)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise ValueError("not HOST:PORT")
    return match[1] or match[2], int(match[3])


def parse_address(text: str) -> Address:
    """Parse IP:PORT, or raise ValueError. No name is looked up: a user may have sent it."""
    name, port = split_address(text)
    host = ipaddress.ip_address(name)
    return Address(getattr(host, "ipv4_mapped", None) or host, port)


def resolve(setting: str, text: str) -> Address:
    """An address that the operator gave, which may have a name."""
    try:
        name, port = split_address(text)
        found = min(socket.getaddrinfo(name, port, type=socket.SOCK_STREAM))
    except (ValueError, OSError) as error:
        raise InvalidRequest(
            f"{setting} is {text!r} ({error}); write it as 10.0.0.5:7477 or [fd00::5]:7477"
        ) from None
    return Address(ipaddress.ip_address(found[4][0]), port)


class AllowList:
    """The networks of the nodes that this one pulls from and serves."""

    def __init__(self, networks: Sequence[str]) -> None:
        try:
            self._networks = [ipaddress.ip_network(n.strip(), strict=False) for n in networks]
        except ValueError as error:
            raise InvalidRequest(f"peer_allow: {error}; give networks, as 10.0.0.0/16") from None

    @property
    def only_loopback(self) -> bool:
        return all(network.is_loopback for network in self._networks)

    def own_interface(self) -> str | None:
        """This node's interface in these networks, if it has just one besides loopback."""
        if self.only_loopback:
            return None
        inside = {name for name, host in own_addresses() if host in self and not host.is_loopback}
        return inside.pop() if len(inside) == 1 else None

    def __contains__(self, host: Host) -> bool:
        return any(host in network for network in self._networks)

    def check(self, host: Host, whose: str) -> None:
        """Raise PullFailed unless the host is allowed. `whose` names this list in the message."""
        if host not in self:
            raise PullFailed(
                f"{host} is not on {whose} allow-list; add it to peer_allow there if it is a node"
            )


class _Interface(ctypes.Structure):
    """The start of libc's struct ifaddrs."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def address_towards(peer: Host) -> Host:
    """The address from which this node reaches a peer. Raises OSError if there is none."""
    family = socket.AF_INET if peer.version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(peer), 1))  # this chooses a route, and sends nothing
        return ipaddress.ip_address(probe.getsockname()[0])


def interface_towards(peer: Host) -> str:
    """The network interface by which this node reaches a peer. Raises OSError if none does."""
    own = address_towards(peer).packed
    for interface, host in own_addresses():
        if host.packed == own:
            return interface
    raise OSError(f"no interface leads to {peer}")


def own_addresses() -> list[tuple[str, Host]]:
    """Each address of this node, after the name of its interface."""
    # For each family, the offset and size of the address in a sockaddr.
    places: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
    libc, first, found = ctypes.CDLL(None), ctypes.c_void_p(), []
    libc.getifaddrs(ctypes.byref(first))
    try:
        following = first.value
        while following:
            entry = _Interface.from_address(following)
            family = entry.address and ctypes.c_ushort.from_address(entry.address).value
            if family in places:
                offset, size = places[family]
                host = ipaddress.ip_address(ctypes.string_at(entry.address + offset, size))
                found.append((entry.name.decode().partition(":")[0], host))
            following = entry.next
    finally:
        libc.freeifaddrs(first)
    return found
