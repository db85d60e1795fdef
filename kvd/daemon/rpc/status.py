"""The daemon's state, as a message."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from importlib.metadata import version

from kvd.daemon.node import Node
from kvd.daemon.rpc.tenants_view import tenants_view
from kvd.daemon.tenant_usage import tenant_usage
from kvd.daemon.workers.fd_socket import FdServer
from kvd.disk import Disk
from kvd.geometry.model import OPERATOR, Space
from kvd.v1 import kvd_pb2 as pb

VERSION = version("kvd")
_ROWS_A_TURN = 64


async def status_of(node: Node, fd_server: FdServer, tenant: str) -> pb.StatusReply:
    """What a tenant may see. The operator sees all."""
    reply = await _whole_status(node, fd_server)
    reply = tenants_view(reply, tenant) if tenant else reply
    _add_use(reply, node, tenant)
    return reply


async def _whole_status(node: Node, fd_server: FdServer) -> pb.StatusReply:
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
    for (name, tenant), (count, blocks) in sorted(node.leases.by_model.items()):
        reply.leases.add(model=name, count=count, blocks=blocks, tenant=tenant)
    if node.disk:
        _add_disk(reply, node.disk)
    on_disk = node.disk.stored() if node.disk else {}
    for listed, counts in (reply.models, stored), (reply.disk_models, on_disk):
        for number, row in enumerate(_rows(node, counts), 1):
            listed.append(row)
            if not number % _ROWS_A_TURN:
                await asyncio.sleep(0)
    return reply


def _rows(node: Node, stored: Mapping[Space, tuple[int, int]]) -> Iterator[pb.StatusReply.Stored]:
    titles = node.hits.titles()
    for space, (blocks, size) in stored.items():
        yield pb.StatusReply.Stored(
            model=space.model_name,
            group=space.group_name,
            blocks=blocks,
            bytes=size,
            tenant=space.tenant,
            block_tokens=space.block_tokens,
            title=titles.get(space.identity.hex()),
        )


def _add_use(reply: pb.StatusReply, node: Node, tenant: str) -> None:
    """Add a tenant's hits, tiers, watchers and retentions to its view, and the node's peers."""
    node.hits.add_to(reply, tenant)
    reply.peers.CopyFrom(node.cluster.status())
    for (owner, peer), size in list(node.pulls.pulled.items()):
        if tenant in (OPERATOR, owner):
            reply.peers.pulled_bytes[peer] += size
    watchers, retentions = node.watching.watchers, node.retentions.live()
    if tenant == OPERATOR:
        reply.watchers, reply.retentions = watchers.total(), retentions.total()
        retained = node.retentions.retained_bytes()
    else:
        reply.watchers, reply.retentions, retained = watchers[tenant], retentions[tenant], {}
    tiers = {"pool": (reply.pool.capacity_bytes, reply.pool.stored_bytes)}
    if drives := reply.drives:
        tiers["disk"] = sum(d.capacity_bytes for d in drives), sum(d.used_bytes for d in drives)
    for name, (capacity, stored) in tiers.items():
        reply.tiers.add(
            tier=name,
            capacity_bytes=capacity,
            stored_bytes=stored,
            retained_bytes=retained.get(name),
        )


def _add_disk(reply: pb.StatusReply, disk: Disk) -> None:
    reply.disk_loading = disk.loading
    for drive in disk.stats().drives:
        reply.drives.add(
            path=drive.path,
            capacity_bytes=drive.capacity,
            used_bytes=drive.used,
            problem=drive.problem,
        )
