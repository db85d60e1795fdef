"""What an operator can set about other nodes."""

from typing import Literal

from pydantic import BaseModel

MIN_TIMEOUT, MAX_TIMEOUT = 0.1, 120.0


class PeerSettings(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    peer_listen: str = ""
    """`HOST:PORT` on which other nodes pull blocks."""
    peer_advertise: str = ""
    """`HOST:PORT` at which other nodes reach this one, if not `peer_listen`."""
    peer_allow: tuple[str, ...] = ("127.0.0.0/8", "::1")
    """Networks that this node pulls from and serves."""
    peer_tls_cert: str = ""
    """This node's PEM certificate, for mutual TLS."""
    peer_tls_key: str = ""
    """This node's PEM key."""
    peer_tls_ca: str = ""
    """The authority's PEM certificate."""
    peer_tls_name: str = ""
    """A DNS name that all certificates have, instead of their IP addresses."""
    peer_trusted_network: bool = False
    """Allow peers beyond loopback without TLS."""
    peer_data_ports: str = ""
    """`FIRST-LAST`, to limit the data ports."""
    peer_transport: Literal["auto", "UCX", "LIBFABRIC"] = "auto"
    """The NIXL back end for all pulls, or `auto` for the best way to each node."""
    peer_timeout: float = 5.0
    """Seconds without heartbeat or progress that fail a pull."""
    peer_max_pulls: int = 8
    """Concurrent pulls from one source. Others wait."""
