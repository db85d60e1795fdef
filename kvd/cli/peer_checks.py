"""What `kvd doctor` checks of the way to other nodes."""

import asyncio
import os
import socket

import grpc
import numpy as np

from kvd.cli.findings import FAIL, NOTE, OK, WARN, Finding, finding_from
from kvd.daemon.config.settings import Settings
from kvd.errors import Error, PullFailed
from kvd.peer.access import Access
from kvd.peer.addresses import Address, AllowList
from kvd.peer.directory.settings import endpoint_of, redacted
from kvd.peer.nixl import libfabric
from kvd.peer.nixl.rdma import RdmaPort, rdma_ports
from kvd.peer.nixl.ucx import check_nixl
from kvd.peer.reader.dialer import Dialer
from kvd.v1.kvd_pb2 import ReleaseRequest
from kvd.v1.peer_pb2_grpc import PeerStub

_DIRECTORY_SECONDS = 5.0  # beyond directory_timeout, as the daemon allows for connecting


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
    has_efa = any(port.is_efa and not port.problem for port in ports)
    if settings.peer_transport == "LIBFABRIC" or has_efa:
        network = describe_libfabric(ports, settings.peer_transport)
    return network._replace(found=f"{found}; {network.found}")


def describe_libfabric(ports: list[RdmaPort], transport: str) -> Finding:
    """For a node that has EFA, or is told to use LIBFABRIC: make an agent as the daemon would."""
    efa = ", ".join(port.name for port in ports if port.is_efa and not port.problem)
    if transport == "UCX":
        found = f"peer_transport sends {efa} through UCX, and EFA needs LIBFABRIC"
        return Finding(WARN, found, "leave peer_transport out, or set UCX_TLS=tcp")
    if problem := libfabric.missing():
        if transport == "auto":
            return finding_from(WARN, f"{efa} goes through UCX, which may fail, since {problem}")
        return finding_from(FAIL, problem)
    memory = np.ones(4096, np.uint8)
    try:
        libfabric.new_agent("", memory.ctypes.data, memory.nbytes)
    except OSError as error:
        return finding_from(FAIL, str(error))
    if not efa:
        found = "pulls use LIBFABRIC, but no EFA port is usable, so it chooses another provider"
        return Finding(WARN, found, "leave peer_transport out, or see `fi_info -p efa`")
    found = f"pulls use LIBFABRIC, meant for {efa}; kvd has not been tested on EFA"
    return Finding(NOTE, found, "check that `fi_info -p efa` lists them, or libfabric takes TCP")


def describe_rdma(ports: list[RdmaPort]) -> Finding:
    used = [port for port in ports if not port.problem]
    names = ", ".join(port.name for port in used)
    summary = f"pulls use RDMA on {names}" if used else "no usable RDMA port, so pulls use TCP"
    found = "\n".join([summary, *(f"{port.name} {port.problem}" for port in ports if port.problem)])
    if ports and not used:
        cure = "for RDMA, see `rdma link`, and give kvd the devices (rdma.conf, or a device plugin)"
        return Finding(NOTE, found, cure)
    return Finding(OK, found)


def check_peer_port(settings: Settings, is_running: bool) -> Finding:
    """Call a running daemon's port as another node would. Without one, see that it is free."""
    access = Access(settings)
    assert access.listen and access.advertised
    if not is_running:
        return _free_port(access.listen)
    try:
        asyncio.run(_call(access, access.advertised, settings.peer_timeout))
    except PullFailed as error:
        found = f"at {access.advertised}, {str(error).rpartition('; ')[0] or error}"
        cure = (
            "restart a daemon that has other settings; check peer_advertise, the firewall, and "
            "that the certificate is valid and names this address or peer_tls_name"
        )
        return Finding(FAIL, found, cure)
    return Finding(OK, f"{access.advertised} answers, {'with' if access.tls else 'without'} TLS")


def _free_port(address: Address) -> Finding:
    family = socket.AF_INET if address.host.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as gRPC does
            probe.bind((str(address.host), address.port))
    except OSError as error:
        cure = "set peer_listen to a free port on one of this node's addresses"
        return Finding(FAIL, f"a daemon cannot listen on {address}: {error.strerror}", cure)
    return Finding(OK, f"{address} is free")


async def _call(access: Access, address: Address, timeout: float) -> None:
    async def release_nothing(stub: PeerStub) -> None:
        try:
            await stub.Release(ReleaseRequest(), timeout=timeout)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.PERMISSION_DENIED:
                raise

    # A node need not be on its own allow-list, so its refusal is an answer too.
    access.allowed = AllowList([str(address.host)])
    dialer = Dialer(access)
    try:
        await dialer.call(address, release_nothing)
    finally:
        await dialer.stop()


def check_directory(settings: Settings) -> Finding:
    """Run the daemon's script in each of the directory's partitions. It stores no hint."""
    from kvd.peer.directory.hints import ping
    from kvd.peer.directory.server import Server
    from kvd.peer.directory.service import explain

    async def count_servers() -> int:
        server = await Server.connect(endpoint)
        try:
            await ping(server)
            return len(server.members())
        finally:
            await server.close()

    endpoint, name = endpoint_of(settings), redacted(settings.directory)
    seconds = _DIRECTORY_SECONDS + settings.directory_timeout
    try:
        servers = asyncio.run(asyncio.wait_for(count_servers(), seconds))
    except Exception as error:
        finding = finding_from(FAIL, f"{name} cannot be used: {explain(error)}")
        cure = "check that the server is up, and the URL, the firewall and the user's rights"
        return finding._replace(cure=finding.cure or cure)
    return Finding(OK, f"{name} answers" + (f", as a cluster of {servers}" if servers else ""))
