"""What an operator can set about the directory."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class DirectorySettings:
    directory: str = field(
        default="", metadata={"help": "redis:// or rediss:// URL of the cluster's directory"}
    )
