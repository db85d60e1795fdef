"""What an operator can set about other nodes."""

from dataclasses import dataclass, field

MIN_TIMEOUT, MAX_TIMEOUT = 0.1, 120.0


@dataclass(frozen=True)
class PeerSettings:
    peer_listen: str = field(
        default="", metadata={"help": "HOST:PORT on which other nodes pull blocks; off if empty"}
    )
    peer_advertise: str = field(
        default="",
        metadata={"help": "HOST:PORT at which other nodes reach this one, if not peer_listen"},
    )
    peer_allow: tuple[str, ...] = field(
        default=("127.0.0.0/8", "::1"),
        metadata={"help": "the networks of the nodes that this one pulls from and serves"},
    )
    peer_tls_cert: str = field(
        default="", metadata={"help": "this node's certificate for mutual TLS, a PEM file"}
    )
    peer_tls_key: str = field(default="", metadata={"help": "its private key, a PEM file"})
    peer_tls_ca: str = field(
        default="",
        metadata={"help": "the authority that signs all nodes' certificates, a PEM file"},
    )
    peer_tls_name: str = field(
        default="",
        metadata={"help": "a DNS name in every node's certificate; if empty, each has its own IP"},
    )
    peer_trusted_network: bool = field(
        default=False, metadata={"help": "allow peers beyond loopback without TLS"}
    )
    peer_data_ports: str = field(
        default="",
        metadata={"help": "FIRST-LAST, the TCP ports that NIXL listens on; any if empty"},
    )
    peer_timeout: float = field(
        default=5.0,
        metadata={"help": "seconds without a sign of life or progress after which a pull fails"},
    )
    peer_max_pulls: int = field(
        default=8,
        metadata={"help": "pulls that move bytes from one source at a time; the others wait"},
    )
