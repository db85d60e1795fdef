"""What `kvd doctor` checks of the way to other nodes."""

import os

from kvd.cli.findings import FAIL, NOTE, OK, WARN, Finding, finding_from
from kvd.daemon.config.settings import Settings
from kvd.errors import Error
from kvd.peer.nixl.rdma import RdmaPort, rdma_ports
from kvd.peer.nixl.ucx import check_nixl


def check_transport(settings: Settings) -> Finding:
    ports = rdma_ports(os.environ.get("UCX_NET_DEVICES"))  # before an agent sets that variable
    try:
        found = check_nixl()
    except Error as error:
        level = FAIL if settings.peer_listen or settings.directory else WARN
        finding = finding_from(level, error)
        cure = "check the UCX_* variables, and run this again with UCX_LOG_LEVEL=debug"
        return finding._replace(cure=finding.cure or cure)
    network = describe_rdma(ports)
    return network._replace(found=f"{found}; {network.found}")


def describe_rdma(ports: list[RdmaPort]) -> Finding:
    used = [port for port in ports if not port.problem]
    names = ", ".join(port.name for port in used)
    summary = f"pulls use RDMA on {names}" if used else "no usable RDMA port, so pulls use TCP"
    found = "\n".join([summary, *(f"{port.name} {port.problem}" for port in ports if port.problem)])
    if any(port.is_efa for port in used):
        found += "\nkvd drives EFA through UCX, not LIBFABRIC, the back end that NIXL advises"
        return Finding(WARN, found, "if pulls fail or are slow, set UCX_TLS=tcp")
    if ports and not used:
        cure = "for RDMA, see `rdma link`, and give kvd the devices (rdma.conf, or a device plugin)"
        return Finding(NOTE, found, cure)
    return Finding(OK, found)
