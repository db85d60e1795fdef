"""What the local service asks of tickets and other nodes."""

import logging
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kvd.errors import InvalidRequest, PullFailed, Unavailable
from kvd.fetch.source import Source, TimedOut
from kvd.fetch.staging import Staging
from kvd.geometry import limits
from kvd.geometry.model import Space, tenant_of
from kvd.peer import metrics
from kvd.peer.access import Access
from kvd.peer.addresses import Address, parse_address
from kvd.peer.clearing.files import StampFiles
from kvd.peer.clearing.removed_keys import RemovedKeys
from kvd.peer.clearing.screen import Screen
from kvd.peer.clearing.stamps import Drop, Scope
from kvd.peer.directory.tier import Tier
from kvd.peer.reader.dialer import Dialer
from kvd.peer.reader.local_lease import LocalLease
from kvd.peer.reader.peer_health import PeerHealth
from kvd.peer.reader.source import PeerSource
from kvd.peer.server.port import Port
from kvd.peer.tickets import Issuer, lease_ended, parse_ticket
from kvd.peer.transports import Transports
from kvd.store import Lease, Leases, Store
from kvd.v1 import kvd_pb2 as pb

log = logging.getLogger(__name__)

_MAX_TICKETS = 256
# Seconds. A hint is worth less waiting than a ticket, and a release ends within a client's timeout.
_HINT_TIMEOUT = 1.0
_RELEASE_TIMEOUT = 3.0
_CLEAR_TIMEOUT = 30.0


class Cluster:
    """This node among the others: its tickets, its sources, its peer port and its directory.

    `settings` are the daemon's. If the node keeps blocks beyond its pool, `tier` lists them for the
    directory, and `staging` reads them for other nodes. `drop` does its part of a cluster's clear.
    """

    def __init__(
        self,
        settings: Any,
        store: Store,
        leases: Leases,
        tier: Tier | None,
        staging: Staging | None,
        drop: Drop,
    ) -> None:
        self._store = store
        self._leases = leases
        self._staging = staging
        self._tenants = frozenset(settings.tenants)
        self._timeout: float = settings.peer_timeout
        self.hint_timeout = min(self._timeout, _HINT_TIMEOUT)
        self._access = access = Access(settings)
        self._issuer = Issuer(leases, access.advertised)
        self._dialer = Dialer(access)
        self._transports = Transports(settings, access, store.pool)
        self._agents = self._transports.agents
        self._health = PeerHealth(lambda address: self._release_at(address, ""))
        self._port: Port | None = None
        self._directory = None
        self._clears = None
        if settings.directory:
            from kvd.peer.clearing.clears import Clears
            from kvd.peer.directory.service import Directory

            self._directory = Directory(settings, store, str(access.advertised or ""), tier)
            name = str(access.advertised or f"{socket.gethostname()}:{settings.socket}")
            files = StampFiles(settings.socket, settings.disk_path)
            self._clears = Clears(self._directory, name, settings.directory_ttl, files, drop)
        self.screen = Screen(self._clears, RemovedKeys(settings.socket))

    @property
    def has_directory(self) -> bool:
        return self._directory is not None

    def status(self) -> pb.StatusReply.Peers:
        directory = self._directory and ("up" if self._directory.is_up else "down")
        return pb.StatusReply.Peers(
            address=str(self._access.advertised or ""),
            unhealthy=sorted(map(str, self._health.unhealthy)),
            directory=directory or "off",
        )

    async def start(self) -> None:
        access = self._access
        if access.listen and access.advertised:
            port = Port(
                access,
                self._store,
                self._staging,
                self._issuer,
                self._transports,
                self._timeout,
                self.screen if self._directory else None,
                self._tenants,
            )
            await port.start()
            self._port = port
            # On RDMA, registering the pool takes long, and no pull should wait for that.
            own = access.advertised if access.listen.host.is_unspecified else access.listen
            is_libfabric = self._transports.prefers_libfabric(own.host.is_loopback)
            try:
                with self._agents.towards(own.host, is_libfabric).in_use() as agent:
                    await agent.metadata()
            except PullFailed as error:
                await port.stop()
                raise Unavailable(f"peer_listen needs a NIXL agent, but {error}") from None
        elif interface := access.allowed.own_interface():
            # A node that only reads has nothing to wait for. If this fails, a pull tries again.
            self._agents.on(interface, self._transports.prefers_libfabric(is_loopback=False))
        if self._directory:
            await self._directory.start()
        if self._clears:
            await self._clears.start(pool_is_empty=not self._store.stored())

    async def stop(self) -> None:
        if self._clears:
            await self._clears.stop()
        if self._directory:
            await self._directory.stop()
        if self._port:
            await self._port.stop()
        await self._health.stop()
        await self._dialer.stop()
        await self._agents.stop(self._timeout)

    def change_access(self, access: Access) -> None:
        """Judge new pulls by this allow-list, and make new connections with these certificates."""
        self._access.adopt(access)
        self._dialer.start_afresh()

    async def clear(self, scope: Scope, timeout: float | None) -> pb.ClearReply:
        """Clear every node that shares the directory. Returns how far each has come."""
        if not self._clears:
            raise InvalidRequest(
                "this daemon has no directory, so it knows no other nodes, and nothing was "
                "cleared; clear each node by itself"
            )
        nodes = await self._clears.clear(scope, _CLEAR_TIMEOUT if timeout is None else timeout)
        blocks, disk_blocks = sum(n.blocks for n in nodes), sum(n.disk_blocks for n in nodes)
        return pb.ClearReply(blocks=blocks, disk_blocks=disk_blocks, nodes=nodes)

    def ticket(self, lease: Lease) -> str:
        return self._issuer.ticket(lease)

    def renew(self, ticket: str, tenant: str) -> bool:
        """Start the time of a tenant's lease on this node again. False if it has no such lease."""
        lease = self._issuer.lease(ticket)
        return (
            lease is not None and tenant_of(lease.model) == tenant and self._leases.renew(lease.id)
        )

    async def release(self, ticket: str, tenant: str) -> None:
        """End the lease behind a ticket, on whichever node it is, if it is the tenant's."""
        _, address, owner = parse_ticket(ticket)
        if owner != tenant:
            return
        if address in (None, self._access.advertised):
            await self._issuer.release(ticket)
        elif address:
            await self._release_at(address, ticket)

    def sources_behind(self, tickets: Sequence[str], tenant: str) -> list[Source]:
        """A source for each ticket. Raises PullFailed if one is known to be of no use."""
        limits.at_most(len(tickets), _MAX_TICKETS, "tickets")
        return [self._source(ticket, tenant) for ticket in dict.fromkeys(tickets)]

    async def hinted_sources(
        self,
        keys: np.ndarray,
        complete: Mapping[Space, np.ndarray],
        begun: Mapping[Space, np.ndarray],
    ) -> list[PeerSource]:
        """The healthy nodes that the directory names for what is not `complete` on this one."""
        sources = []
        for text in await self._directory.locate(keys, complete, begun) if self._directory else ():
            with suppress(ValueError):
                address = parse_address(text)
                if address != self._access.advertised and self._health.is_healthy(address):
                    sources.append(self._peer(address, ""))
        return sources

    def note_failure(self, source: PeerSource, failure: PullFailed) -> None:
        """Note that a node which the directory had named has failed a pull."""
        metrics.FALLBACKS.inc()
        log.info("%s", failure)
        # A node that refuses at once costs the next pull nothing.
        if isinstance(failure, TimedOut) or source.failed_in_transfer:
            self._health.mark_unhealthy(source.address)

    def _source(self, ticket: str, tenant: str) -> Source:
        _, address, owner = parse_ticket(ticket)
        if owner != tenant:
            raise PullFailed(
                "the ticket is another tenant's; recompute the blocks, and connect both engines to "
                "sockets of one tenant"
            )
        if lease := self._issuer.lease(ticket):
            return LocalLease(self._store, lease)
        if not address:
            raise PullFailed(
                "the ticket's lease has ended, or is on another node that has no peer port; "
                "recompute the blocks, and start sources with peer_listen"
            )
        if address == self._access.advertised:
            raise lease_ended()
        return self._peer(address, ticket)

    def _peer(self, address: Address, ticket: str) -> PeerSource:
        return PeerSource(
            self._dialer, self._transports, self.screen, address, ticket, self._timeout
        )

    async def _release_at(self, address: Address, ticket: str) -> None:
        request, timeout = pb.ReleaseRequest(ticket=ticket), min(self._timeout, _RELEASE_TIMEOUT)
        try:
            await self._dialer.call(address, lambda stub: stub.Release(request, timeout=timeout))
        except PullFailed as error:
            raise PullFailed(f"the lease at {address} is left to expire: {error}") from None
