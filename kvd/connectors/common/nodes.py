"""Tells which of an engine's processes share a daemon."""

import os
from pathlib import Path
from socket import gethostname


def node_name(socket: str | None) -> str:
    """A name for this node. Processes with the same name reach the same daemon."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{gethostname()}/{socket or os.environ.get('KVD_SOCKET', '')}"
