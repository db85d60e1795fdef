"""Makes agents with NIXL's LIBFABRIC back end, which is the one for Amazon's EFA.

By NIXL's source, it differs from UCX in ways that a transfer must allow for:

- An agent sends nothing to another until each has loaded the other's metadata.
- A write that is done at the source may not have landed. Only its notification proves that.
- An agent can meet 255 others in its life.
- A handle that is released in flight is still used.
"""

import ctypes
import os
import secrets
from typing import Any

from kvd.errors import InvalidRequest
from kvd.peer.nixl.ucx import bindings

MOST_PEERS = 200  # after which an agent is replaced
_NAP_MICROSECONDS = 200  # nothing wakes the progress thread, and it posts the writes too


def missing() -> str:
    """What keeps the back end from loading, with the cure, or "". NIXL's wheel has none of it."""
    try:
        package = bindings().__name__.partition(".")[0]
    except ImportError as error:
        return str(error)
    needs = {"libfabric.so.1": "Amazon's EFA software", "libhwloc.so.15": "hwloc 2"}
    if (cuda := package.removeprefix("nixl_cu")) != package:
        needs |= {
            "libcuda.so.1": "NVIDIA's driver",
            f"libcudart.so.{cuda}": f"CUDA {cuda}'s runtime",
        }
    lacking = [library for library in needs if not _loads(library)]
    return (
        f"NIXL's LIBFABRIC back end cannot load {', '.join(lacking)}; install "
        f"{' and '.join(map(needs.__getitem__, lacking))}, or add the folders to LD_LIBRARY_PATH"
        if lacking
        else ""
    )


def check() -> None:
    """Raise InvalidRequest unless the back end can load."""
    if problem := missing():
        raise InvalidRequest(f"peer_transport is LIBFABRIC, but {problem}")


def new_agent(interface: str, address: int, size: int) -> Any:
    """An agent with this memory registered. Without EFA, libfabric uses TCP on `interface`."""
    nixl = bindings()
    # Within a host, EFA's provider would copy through shared memory, past the quarantine.
    os.environ.setdefault("FI_EFA_ENABLE_SHM_TRANSFER", "0")
    if interface:
        os.environ.setdefault("FI_TCP_IFACE", interface)
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _NAP_MICROSECONDS
    config.syncMode = nixl.NIXL_THREAD_SYNC_NONE
    agent = nixl.nixlAgent(f"kvd-{secrets.token_hex(12)}", config)
    try:
        agent.createBackend("LIBFABRIC", {})
        agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(address, size, 0, "")]))
    except Exception as error:
        raise OSError(
            f"NIXL's LIBFABRIC back end does not start ({error}); check that libfabric is 1.21 or "
            "later, `fi_info -p efa` and the limit on locked memory, or set peer_transport to UCX"
        ) from None
    return agent


def _loads(library: str) -> bool:
    try:
        return bool(ctypes.CDLL(library))
    except OSError:
        return False
