"""The gRPC service that workers call."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
import numpy as np

from kvd import errors, store
from kvd.daemon.disk import FLUSH_SECONDS, flush_disk
from kvd.daemon.node import Node
from kvd.daemon.observe import metrics
from kvd.daemon.observe.failures import reported
from kvd.daemon.rpc.http2.call import Call
from kvd.daemon.rpc.http2.server import Server
from kvd.daemon.rpc.inline import InlineCalls
from kvd.daemon.rpc.status import status_of
from kvd.daemon.unpacking import Unpacked, unpack
from kvd.daemon.workers.attachment import MAX_IN_FLIGHT, Attachment, refusal
from kvd.daemon.workers.fd_socket import FdServer
from kvd.geometry.model import OPERATOR, Model, spaces_of
from kvd.geometry.shard import Wants, wants_of
from kvd.peer.clearing.stamps import Scope
from kvd.protocol import retention, wire
from kvd.v1 import kvd_pb2 as pb
from kvd.v1.kvd_pb2_grpc import KvdServicer, add_KvdServicer_to_server

log = logging.getLogger(__name__)


def _in_grpc_terms(op: str, serve: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    """Turn a handler's errors into gRPC's. Its last argument is the call's context."""

    async def handler(*arguments: Any) -> Any:
        try:
            return await serve(*arguments)
        except Exception as error:
            status = _status(reported(op, error))
        await arguments[-1].abort(*status, (wire.OWN_ERROR,))

    return handler


def _unary(method: Callable[[Any, Any], Awaitable[Any]]) -> Callable[..., Any]:
    return _in_grpc_terms(method.__name__.lower(), lambda self, request, _: method(self, request))


def _of_a_model(kind: type) -> Callable[..., Any]:
    """As `_unary`, for a serialized request with a model, which may be slow to parse."""

    def decorate(method: Callable[[Any, Any], Awaitable[Any]]) -> Callable[..., Any]:
        async def serve(self: Any, serialized: memoryview, _: Any) -> Any:
            return await method(self, (await unpack(kind, serialized)).message)

        return _in_grpc_terms(method.__name__.lower(), serve)

    return decorate


def _keyed(kind: type) -> Callable[..., Any]:
    """As `_unary`, for a serialized request with keys. The method gets those packed."""

    def decorate(method: Callable[[Any, Any, np.ndarray], Awaitable[Any]]) -> Callable[..., Any]:
        async def serve(self: Any, serialized: memoryview, _: Any) -> Any:
            request: Unpacked[Any] = await unpack(kind, serialized)
            return await method(self, request.message, await request.keys())

        return _in_grpc_terms(method.__name__.lower(), serve)

    return decorate


def _status(error: errors.Error) -> tuple[grpc.StatusCode, str]:
    """An error's gRPC code and text. To keep the error itself would keep its request in memory."""
    return wire.STATUS_CODES[type(error)], wire.status_text(error)


async def _wanted(message: pb.Blocks, tenant: str) -> tuple[Model, Wants]:
    def read() -> tuple[Model, Wants]:
        model = wire.model_from(message.model, tenant)
        return model, wants_of(model, wire.shards_from(message))

    is_slow = wire.is_slow_to_read(message.model, message.shards)
    return await asyncio.to_thread(read) if is_slow else read()


class Service(KvdServicer):
    """The calls of one tenant's socket. Every model, ticket and attachment is that tenant's."""

    def __init__(self, node: Node, fd_server: FdServer, tenant: str = OPERATOR) -> None:
        self._tenant = tenant
        self._node = node
        self._fd_server = fd_server

    def add_to(self, server: Server) -> None:
        """Register the service with a server.

        Put and Get are served as streams of one message, which look the same on the wire. So a
        request is not read before its turn, and a turn lasts until the reply has gone.
        """
        calls = InlineCalls(self._node.transfers, self._node.cpu, self._tenant)
        handlers = {
            "Put": grpc.stream_unary_rpc_method_handler(_in_grpc_terms("put", calls.put)),
            "Get": grpc.unary_stream_rpc_method_handler(_in_grpc_terms("get", calls.get)),
            "Transfer": grpc.stream_stream_rpc_method_handler(self.Transfer, None, _serialized),
            "Watch": grpc.unary_stream_rpc_method_handler(self.Watch, None, _serialized),
        }
        keyed = "Lookup", "Lease", "Pull", "Remove", "Locate", "Retain"
        for method in *keyed, "Attach", "Unretain", "Describe", "Report":
            serve = getattr(self, method)
            handlers[method] = grpc.unary_unary_rpc_method_handler(serve, None, _serialized)
        name = pb.DESCRIPTOR.services_by_name["Kvd"].full_name
        # The first handler that has a method serves it.
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        add_KvdServicer_to_server(self, server)

    @_of_a_model(pb.AttachRequest)
    async def Attach(self, request: pb.AttachRequest) -> pb.AttachReply:
        self._fd_server.receive(request.attachment)
        attachment = self._fd_server.find(request.attachment, self._tenant)
        task = attachment.spawn(attachment.describe(request))
        await asyncio.wait([task])
        if task.cancelled():
            raise errors.Unavailable("the attachment closed before it was ready; attach again")
        task.result()
        return pb.AttachReply(
            fd_socket_transfers=True, drops_abandoned_puts=True, fd_socket_layers=True
        )

    @_unary
    async def GpuNeeds(self, request: pb.GpuNeedsRequest) -> pb.GpuNeedsReply:
        return await asyncio.to_thread(self._node.memories.gpu_needs, request.device)

    async def Transfer(self, _: Any, context: Call) -> None:
        writing = asyncio.Lock()
        replies: set[asyncio.Task[None]] = set()

        async def reply(answer: pb.TransferReply) -> None:
            # If the stream has broken, the worker learns the outcome from the fd socket.
            with suppress(Exception):
                async with writing:
                    await context.write(answer)

        async def serve(attachment: Attachment, request: Unpacked[pb.TransferRequest]) -> None:
            await reply(await attachment.answer(request))

        while (serialized := await context.read()) is not grpc.aio.EOF:
            try:
                request = await unpack(pb.TransferRequest, serialized)
                attachment = self._fd_server.find(request.message.attachment, self._tenant)
                task = attachment.spawn(serve(attachment, request))
            except errors.InvalidRequest as error:
                await context.abort(*_status(error))
            except errors.Unavailable as error:
                await reply(refusal(request.message, error))
                continue
            replies.add(task)
            task.add_done_callback(replies.discard)
            if len(replies) >= MAX_IN_FLIGHT:
                await asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED)
        if replies:
            await asyncio.wait(replies)

    @_keyed(pb.Blocks)
    async def Lookup(self, request: pb.Blocks, keys: np.ndarray) -> pb.LookupReply:
        model, wants = await _wanted(request, self._tenant)
        count = await self._node.store.lookup(wants, keys)
        _count_tokens(model, count, len(keys))
        return pb.LookupReply(count=count)

    @_keyed(pb.LeaseRequest)
    async def Lease(self, request: pb.LeaseRequest, keys: np.ndarray) -> pb.LeaseReply:
        model, wants = await _wanted(request.blocks, self._tenant)
        ttl = request.ttl if request.HasField("ttl") else store.DEFAULT_TTL
        lease = await self._node.leases.grant(model, wants, keys, ttl, request.pending)
        if not request.pending:
            _count_tokens(model, lease.count, len(keys))
        return self._lease_reply(lease)

    @_unary
    async def Renew(self, request: pb.RenewRequest) -> pb.RenewReply:
        if not self._node.cluster.renew(request.ticket, self._tenant):
            raise errors.Miss("the lease has ended; take a new one, and renew it within its ttl")
        return pb.RenewReply()

    @_unary
    async def Release(self, request: pb.ReleaseRequest) -> pb.ReleaseReply:
        await self._node.cluster.release(request.ticket, self._tenant)
        return pb.ReleaseReply()

    @_keyed(pb.PullRequest)
    async def Pull(self, request: pb.PullRequest, keys: np.ndarray) -> pb.LeaseReply:
        pulls, (model, wants) = self._node.pulls, await _wanted(request.blocks, self._tenant)
        if request.tickets:
            return self._lease_reply(
                await pulls.with_tickets(model, wants, keys, request.tickets[:])
            )
        lease, crowded, tiers = await pulls.from_anywhere(model, wants, keys)
        _count_tokens(model, lease.count, len(keys))
        reply = self._lease_reply(lease, crowded)
        reply.explanation.CopyFrom(self._node.hits.explain(wants, keys, lease.count, tiers))
        return reply

    @_keyed(pb.RemoveRequest)
    async def Remove(self, request: pb.RemoveRequest, keys: np.ndarray) -> pb.RemoveReply:
        model = await wire.read_model(request.model, self._tenant)
        blocks = await self._node.removals.remove(spaces_of(model), keys)
        log.info("removed %d blocks of %r", blocks, model.name)
        return pb.RemoveReply(blocks=blocks)

    @partial(_in_grpc_terms, "watch")
    async def Watch(self, serialized: memoryview, context: Call) -> None:
        request = (await unpack(pb.WatchRequest, serialized)).message
        await self._node.watching.watch(request, context.write, self._tenant)

    @_keyed(pb.LocateRequest)
    async def Locate(self, request: pb.LocateRequest, keys: np.ndarray) -> pb.LocateReply:
        return await self._node.watching.locate(request, keys, self._tenant)

    @_keyed(pb.RetainRequest)
    async def Retain(self, request: pb.RetainRequest, keys: np.ndarray) -> pb.RetainReply:
        model = await wire.read_model(request.model, self._tenant)
        ttl = request.ttl if request.HasField("ttl") else retention.DEFAULT_TTL
        count = await self._node.retentions.retain(model, keys, request.id, ttl)
        return pb.RetainReply(count=count)

    @_of_a_model(pb.UnretainRequest)
    async def Unretain(self, request: pb.UnretainRequest) -> pb.UnretainReply:
        await self._node.retentions.end(
            await wire.read_model(request.model, self._tenant), request.id
        )
        return pb.UnretainReply()

    @_of_a_model(pb.DescribeRequest)
    async def Describe(self, request: pb.DescribeRequest) -> pb.DescribeReply:
        return self._node.hits.describe(await wire.read_model(request.model, self._tenant), request)

    @_of_a_model(pb.ReportRequest)
    async def Report(self, request: pb.ReportRequest) -> pb.ReportReply:
        return self._node.hits.report(await wire.read_model(request.model, self._tenant), request)

    @_unary
    async def Status(self, _: pb.StatusRequest) -> pb.StatusReply:
        return await status_of(self._node, self._fd_server, self._tenant)

    @_unary
    async def Clear(self, request: pb.ClearRequest) -> pb.ClearReply:
        name = request.model if request.HasField("model") else None
        tenant = request.tenant if request.HasField("tenant") else self._tenant or None
        if self._tenant not in (OPERATOR, tenant):
            raise errors.InvalidRequest(
                f"this socket reaches only the tenant {self._tenant}; clear another on the main one"
            )
        scope = Scope(tenant, name)
        if request.cluster:
            timeout = request.timeout if request.HasField("timeout") else None
            return await self._node.cluster.clear(scope, timeout)
        blocks, disk_blocks = await self._node.clear(scope)
        on_disk = f", and {disk_blocks} on disk" if self._node.disk else ""
        whose = "" if tenant is None else f" of the tenant {tenant[:64]!r}"
        log.info("cleared %d blocks%s%s", blocks, whose, on_disk)
        return pb.ClearReply(blocks=blocks, disk_blocks=disk_blocks)

    @_unary
    async def Flush(self, request: pb.FlushRequest) -> pb.FlushReply:
        timeout = request.timeout if request.HasField("timeout") else FLUSH_SECONDS
        left = await flush_disk(self._node.disk, timeout, self._tenant or None)
        return pb.FlushReply(unwritten_blocks=left)

    def _lease_reply(self, lease: store.Lease, crowded: bool = False) -> pb.LeaseReply:
        ticket = self._node.cluster.ticket(lease)
        return pb.LeaseReply(count=lease.count, ticket=ticket, crowded=crowded)


def _serialized(reply: Any) -> bytes:
    return reply.SerializeToString()


def _count_tokens(model: Model, hits: int, keys: int) -> None:
    metrics.looked_up(hits * model.block_tokens, (keys - hits) * model.block_tokens)
