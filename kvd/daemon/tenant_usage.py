"""What each tenant has of a node, for its status and its metrics."""

from collections.abc import Iterable

from kvd.daemon.config.tenants import shares_of
from kvd.daemon.node import Node
from kvd.daemon.workers.attachment import Attachment
from kvd.geometry.model import OPERATOR, tenant_of
from kvd.v1 import kvd_pb2 as pb


def tenant_usage(node: Node, workers: Iterable[Attachment]) -> list[pb.StatusReply.Tenant]:
    """The operator, the settings' tenants, and any others that have left blocks behind.

    It is empty if there is only the operator.
    """
    capacity = node.store.pool.capacity
    shares = shares_of(node.tenants, capacity)
    rows = {OPERATOR: pb.StatusReply.Tenant(share_bytes=capacity - sum(shares.values()))}

    def row(name: str) -> pb.StatusReply.Tenant:
        if name not in rows:
            rows[name] = pb.StatusReply.Tenant(name=name)
        return rows[name]

    for name, tenant in node.tenants.items():
        row(name).socket, row(name).share_bytes = tenant.socket, shares[name]
    for space, (blocks, size) in node.store.stored().items():
        row(space.tenant).blocks += blocks
        row(space.tenant).stored_bytes += size
    for space, (_, size) in (node.disk.stored() if node.disk else {}).items():
        row(space.tenant).disk_bytes += size
    if len(rows) == 1:
        return []
    for worker in workers:
        row(worker.tenant).workers += 1
    for lease in node.leases.live.values():
        row(tenant_of(lease.model)).leases += 1
    return list(rows.values())
