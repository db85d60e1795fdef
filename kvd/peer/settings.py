"""What an operator can set about other nodes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class PeerSettings:
    peer_listen: str = field(
        default="", metadata={"help": "HOST:PORT on which other nodes pull blocks; off if empty"}
    )
