"""What each tenant has of a node, for its status, its metrics and its log."""

import logging
from collections.abc import Iterable, Mapping

from kvd.daemon.config.settings import Settings
from kvd.daemon.config.tenants import shares_of
from kvd.daemon.node import Node
from kvd.daemon.workers.attachment import Attachment
from kvd.geometry.model import OPERATOR, Space
from kvd.system.units import format_size
from kvd.v1 import kvd_pb2 as pb

log = logging.getLogger(__name__)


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
    for name, (blocks, size) in _by_tenant(node.store.stored()).items():
        row(name).blocks, row(name).stored_bytes = blocks, size
    for name, (_, size) in _by_tenant(node.disk.stored() if node.disk else {}).items():
        row(name).disk_bytes = size
    if len(rows) == 1:
        return []
    for worker in workers:
        row(worker.tenant).workers += 1
    for (_, tenant_name), (count, _) in node.leases.by_model.items():
        row(tenant_name).leases += count
    for name, one in rows.items():
        one.leased_bytes = node.leases.leased_by(name)
        one.evictions = node.store.shares.evictions(name)
    return list(rows.values())


def _by_tenant(stored: Mapping[Space, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    totals: dict[str, tuple[int, int]] = {}
    for space, (blocks, size) in stored.items():
        before = totals.get(space.tenant, (0, 0))
        totals[space.tenant] = before[0] + blocks, before[1] + size
    return totals


def report_tenants(settings: Settings, node: Node) -> None:
    """Log the tenants of a daemon that has just started."""
    for row in tenant_usage(node, ())[1:]:
        if row.socket:
            share = format_size(row.share_bytes)
            log.info("the tenant %s has %s, and a share of %s", row.name, row.socket, share)
        else:
            log.warning(
                "the settings have no tenant %s, so its blocks serve nobody and are the first to "
                "be evicted; `kvd clear --tenant %s` drops them",
                *(row.name, row.name),
            )
    if settings.tenants and settings.peer_allow and not settings.peer_tls_cert:
        log.warning(
            "without TLS, a tenant's process at an address in peer_allow can pose as a node, and "
            "reach every tenant's blocks; set peer_tls_cert, or peer_allow = [] on a single node"
        )
