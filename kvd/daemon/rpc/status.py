"""The daemon's state, as a message."""

import time
from collections import Counter
from importlib.metadata import version

from kvd.daemon.node import Node
from kvd.daemon.rpc.tenants_view import tenants_view
from kvd.daemon.tenant_usage import tenant_usage
from kvd.daemon.workers.fd_socket import FdServer
from kvd.disk import Disk
from kvd.geometry.model import tenant_of
from kvd.v1 import kvd_pb2 as pb

VERSION = version("kvd")


def status_of(node: Node, fd_server: FdServer, tenant: str) -> pb.StatusReply:
    """What a tenant may see. The operator sees all."""
    reply = _whole_status(node, fd_server)
    return tenants_view(reply, tenant) if tenant else reply


def _whole_status(node: Node, fd_server: FdServer) -> pb.StatusReply:
    usage, stored = node.store.usage(), node.store.stored()
    reply = pb.StatusReply(
        version=VERSION,
        uptime_seconds=time.monotonic() - node.started,
        pool=pb.StatusReply.Pool(
            **{f"{state}_bytes": size for state, size in usage._asdict().items()},
            leased_bytes=node.leases.leased_bytes,
            blocks=sum(blocks for blocks, _ in stored.values()),
        ),
        workers=[attachment.status for attachment in fd_server.attachments],
        tenants=tenant_usage(node, fd_server.attachments),
    )
    for space, (blocks, size) in stored.items():
        reply.models.add(
            model=space.model_name,
            group=space.group_name,
            blocks=blocks,
            bytes=size,
            tenant=space.tenant,
        )
    leases: Counter[tuple[str, str]] = Counter()
    leased: Counter[tuple[str, str]] = Counter()
    for lease in node.leases.live.values():
        owner = lease.model.name, tenant_of(lease.model)
        leases[owner] += 1
        leased[owner] += sum(len(hold.rows) for hold in lease.holds.values())
    for (name, tenant), count in leases.items():
        reply.leases.add(model=name, count=count, blocks=leased[name, tenant], tenant=tenant)
    if node.disk:
        _add_disk(reply, node.disk)
    return reply


def _add_disk(reply: pb.StatusReply, disk: Disk) -> None:
    reply.disk_loading = disk.loading
    for drive in disk.stats().drives:
        reply.drives.add(
            path=drive.path,
            capacity_bytes=drive.capacity,
            used_bytes=drive.used,
            problem=drive.problem,
        )
    for space, (blocks, size) in disk.stored().items():
        reply.disk_models.add(
            model=space.model_name,
            group=space.group_name,
            blocks=blocks,
            bytes=size,
            tenant=space.tenant,
        )
