"""Connections to other nodes' peer ports."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from kvd.errors import PullFailed
from kvd.fetch.source import TimedOut
from kvd.peer.access import Access
from kvd.peer.addresses import Address
from kvd.protocol import wire
from kvd.v1.peer_pb2_grpc import PeerStub

_OPTIONS = [
    *wire.CHANNEL_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
_MAX_CHANNELS = 256


@dataclass(eq=False)
class _Channel:
    """A channel, and how many calls are using it."""

    channel: grpc.aio.Channel
    stub: PeerStub
    users: int = 0


class Dialer:
    """Makes calls to other nodes, over one kept channel for each.

    A channel is kept only while it works: gRPC would wait ever longer to connect again. A closed
    one keeps its socket until its last call is freed, so no call may lie in a reference cycle.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self._channels: dict[Address, _Channel] = {}  # the least recently used first
        self._closing: set[asyncio.Task[None]] = set()
        self._stopped = False

    async def call(
        self,
        address: Address,
        job: Callable[[PeerStub], Awaitable[Any]],
        repeatable: Callable[[], bool] = lambda: True,
    ) -> None:
        """Run a job against a node, and once more if a kept connection turns out to be dead."""
        self._access.allowed.check(address.host, "this node's")
        while True:
            if self._stopped:
                raise PullFailed("this node's daemon is stopping; recompute the blocks")
            kept = self._channels.pop(address, None)
            channel = self._channels[address] = kept or self._connect(address)
            channel.users += 1
            try:
                await job(channel.stub)
                return
            except TimedOut:
                self._drop(address, channel)
                raise
            except grpc.aio.AioRpcError as error:
                self._drop(address, channel)
                if not (kept and error.code() == grpc.StatusCode.UNAVAILABLE and repeatable()):
                    raise _translated(error) from None
            finally:
                channel.users -= 1
                self._close_if_done(address, channel)

    def start_afresh(self) -> None:
        """Have later calls make new connections. Those under way finish on the old ones."""
        while self._channels:
            self._close_if_done(*self._channels.popitem())

    async def stop(self) -> None:
        self._stopped = True
        await asyncio.gather(*self._closing, *(c.channel.close() for c in self._channels.values()))

    def _connect(self, address: Address) -> _Channel:
        if len(self._channels) >= _MAX_CHANNELS:
            oldest = next(iter(self._channels))
            self._close_if_done(oldest, self._channels.pop(oldest))
        target, name = f"ipv{address.host.version}:{address}", self._access.tls_name
        if self._access.tls:
            options = _OPTIONS + ([("grpc.ssl_target_name_override", name)] if name else [])
            channel = grpc.aio.secure_channel(target, self._access.client_credentials(), options)
        else:
            channel = grpc.aio.insecure_channel(target, _OPTIONS)
        return _Channel(channel, PeerStub(channel))

    def _drop(self, address: Address, channel: _Channel) -> None:
        if self._channels.get(address) is channel:
            del self._channels[address]

    def _close_if_done(self, address: Address, channel: _Channel) -> None:
        if not channel.users and self._channels.get(address) is not channel:
            task = asyncio.ensure_future(channel.channel.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)


def _translated(error: grpc.aio.AioRpcError) -> PullFailed:
    """gRPC's error, with its cause and cure."""
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        return PullFailed(error.details())
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return PullFailed("it does not speak the peer protocol kvd.v1; run a kvd of a near release")
    kind = TimedOut if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else PullFailed
    return kind(
        f"the connection failed ({(error.details() or '')[:250]}); check that the node is up and "
        "that both have the same TLS settings"
    )
