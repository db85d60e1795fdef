"""What a model's name is made of. docs/names.md specifies it, so that engines can agree on one."""

from typing import Any, NamedTuple

from kvd.connectors.common.digests import digest

# Raise this if the bytes under a name without an engine's release come to mean something else.
KV_FORMAT = 1


class NameParts(NamedTuple):
    """All that shapes a model's KV, as JSON data. Without `engine`, it makes the shared name."""

    architecture: str
    weights: str  # the digest of their files, or the operator's name for them
    config: dict[str, Any]  # `plain_config`, or else all of config.json
    dtype: str
    files: dict[str, str]  # the digests of the model's code and further settings
    engine: dict[str, Any] | None = None  # what only one engine, or one release, may mean alike
    format: int = KV_FORMAT

    @property
    def name(self) -> str:
        return f"{self.architecture}@{digest(self._asdict()).hex()[:32]}"
