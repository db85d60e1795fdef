"""Finds machine code in the package, or among what earlier starts have compiled."""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

SHIPPED = Path(__file__).parent / "machine-code"
"""What was compiled when the package was built."""

_CHECKSUM = hashlib.sha256().digest_size


def read(name: str) -> bytes | None:
    """The code of that name. A file that is damaged counts as none."""
    for folder in (SHIPPED, *_folders()):
        with suppress(OSError):
            content = (folder / name).read_bytes()
            if content[:_CHECKSUM] == _checksum(name, code := content[_CHECKSUM:]):
                return code
    return None


def write(name: str, code: bytes) -> None:
    """Keep code in the first folder that takes it, if any does."""
    for folder in _folders():
        unfinished = folder / f"{name}.{uuid.uuid4().hex}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            unfinished.write_bytes(_checksum(name, code) + code)
            unfinished.replace(folder / name)
            return
        except OSError:
            with suppress(OSError):
                unfinished.unlink()


def _folders() -> list[Path]:
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kvd"
    parents = os.environ.get("CACHE_DIRECTORY"), Path(__file__).parent / "__pycache__", user
    return [Path(parent) / SHIPPED.name for parent in parents if parent]


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
