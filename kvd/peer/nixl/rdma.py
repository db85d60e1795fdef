"""The host's RDMA ports, and which of them UCX can use from this process."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from kvd.system.limits import read

_ROOT = Path("/")
_RDMA_TRANSPORT = re.compile(r"\b(all|ib|rc|dc|ud|srd)")


class RdmaPort(NamedTuple):
    name: str  # as UCX writes it: mlx5_0:1
    problem: str  # why it carries nothing, or ""
    is_efa: bool


def rdma_ports(chosen: str | None) -> list[RdmaPort]:
    """Every port that the kernel lists. `chosen` is the operator's UCX_NET_DEVICES."""
    classes = _ROOT / "sys/class"
    # A container, or a unit with PrivateDevices, sees the host's list without its device files.
    opened = {
        read(verbs / "ibdev")
        for verbs in classes.glob("infiniband_verbs/uverbs*")
        if os.access(_ROOT / "dev/infiniband" / verbs.name, os.R_OK | os.W_OK)
    }
    ports = []
    for folder in sorted(classes.glob("infiniband/*/ports/*")):
        device = folder.parents[1]
        name, problem = f"{device.name}:{folder.name}", ""
        if read(folder / "state").split()[-1:] != ["ACTIVE"]:
            problem = "is down"
        elif device.name not in opened:
            problem = "has no file in /dev/infiniband that this process may open"
        elif not _is_chosen(name, chosen or "all"):
            problem = "is left out by UCX_NET_DEVICES or UCX_TLS"
        # udev renames EFA's devices, so only the driver tells.
        ports.append(RdmaPort(name, problem, (device / "device/driver").resolve().name == "efa"))
    return ports


def _is_chosen(name: str, devices: str) -> bool:
    transports = os.environ.get("UCX_TLS", "all")
    if transports.startswith("^"):
        has_transport = "ib" not in transports[1:].split(",")
    else:
        has_transport = bool(_RDMA_TRANSPORT.search(transports))
    is_listed = bool({"all", name, name.partition(":")[0]} & set(devices.lstrip("^").split(",")))
    return has_transport and is_listed != devices.startswith("^")
