"""The peer port: lets in the nodes that may read, and starts a session for each pull."""

import asyncio
import logging
from collections.abc import Container
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import grpc

from kvd import errors
from kvd.fetch.staging import Staging
from kvd.peer import messages, metrics
from kvd.peer.access import Access
from kvd.peer.addresses import Host, parse_address
from kvd.peer.clearing.screen import Screen
from kvd.peer.heartbeat_stream import HeartbeatStream
from kvd.peer.server.session import Session
from kvd.peer.settings import MAX_TIMEOUT, MIN_TIMEOUT
from kvd.peer.tickets import Issuer, lease_ended
from kvd.peer.transports import Transports
from kvd.protocol import wire
from kvd.store import Lease, Store
from kvd.v1 import kvd_pb2, peer_pb2_grpc
from kvd.v1 import peer_pb2 as pb

log = logging.getLogger(__name__)

_OPTIONS = [
    ("grpc.max_receive_message_length", 32 << 20),
    # By default a second daemon on the same port would silently get half of the calls.
    ("grpc.so_reuseport", 0),
]


class Port(peer_pb2_grpc.PeerServicer):
    """The gRPC server that other nodes call.

    A node with a directory gives its `screen`. Then a node that is let in may read any block whose
    key it knows, in the pool or through `staging`.
    """

    def __init__(
        self,
        access: Access,
        store: Store,
        staging: Staging | None,
        issuer: Issuer,
        transports: Transports,
        timeout: float,
        screen: Screen | None,
        tenants: Container[str],
    ) -> None:
        self._access = access
        self._store = store
        self._staging = staging
        self._issuer = issuer
        self._transports = transports
        self._timeout = timeout
        self._screen = screen
        self._tenants = tenants
        self._server = grpc.aio.server(options=_OPTIONS)

    async def start(self) -> None:
        peer_pb2_grpc.add_PeerServicer_to_server(self, self._server)
        address = str(self._access.listen)
        try:
            if self._access.tls:
                self._server.add_secure_port(address, self._access.server_credentials())
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:
            raise errors.Unavailable(
                f"peer_listen {address} is in use, or is no address of this node; choose another"
            ) from None
        await self._server.start()
        log.info("serving peers on %s, %s TLS", address, "with" if self._access.tls else "without")

    async def stop(self) -> None:
        await self._server.stop(None)

    async def Read(self, _: Any, context: grpc.aio.ServicerContext) -> None:
        stream = HeartbeatStream(context, self._timeout)
        try:
            reader = self._admit(context)
            if not (first := await stream.receive()):
                return
            request = first.open
            version = messages.agree_version(request.oldest_version, request.newest_version)
            if not MIN_TIMEOUT <= request.timeout <= MAX_TIMEOUT:
                raise messages.malformed("a time-out that is out of range")
            stream.timeout = request.timeout
            if request.tenant and request.tenant not in self._tenants:
                raise errors.PullFailed(
                    f"the source has no tenant {request.tenant[:64]!r}; give it the same name there"
                )
            session = Session(
                self._store, self._staging, self._transports, self._screen, stream, reader
            )
            await session.serve(request, version, self._lease(request.ticket))
        except errors.Error as error:
            metrics.FAILED_READS.inc()
            log.info("a pull by %s failed: %s", unquote(context.peer()), wire.status_text(error))
            failure = pb.FromSource(failure=wire.status_text(error))
            with suppress(asyncio.TimeoutError):  # a paused reader takes nothing
                await asyncio.wait_for(stream.send(failure), self._timeout)

    async def Release(
        self, request: kvd_pb2.ReleaseRequest, context: grpc.aio.ServicerContext
    ) -> kvd_pb2.ReleaseReply:
        try:
            self._admit(context)
        except errors.PullFailed as error:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        await self._issuer.release(request.ticket)
        return kvd_pb2.ReleaseReply()

    def _admit(self, context: grpc.aio.ServicerContext) -> Host:
        """The reader's host, if it is on the allow-list: serving it means dialling its agent."""
        try:
            reader = parse_address(unquote(context.peer()).partition(":")[2]).host
        except ValueError:
            raise errors.PullFailed("the reader has no plain IP address; give it one") from None
        self._access.allowed.check(reader, "the source's")
        return reader

    def _lease(self, ticket: str) -> Lease | None:
        """The lease behind a reader's ticket, or None for a pull that the directory led to."""
        if not ticket and not self._screen:
            raise errors.PullFailed("the source has no directory, so it serves only tickets")
        lease = self._issuer.lease(ticket)
        if ticket and not lease:
            raise lease_ended()
        return lease
