"""The reader's end of direct transfers: its data port, and the connections to that."""

import asyncio
import ipaddress
import secrets
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvd.errors import PullFailed
from kvd.peer.access import Access
from kvd.peer.addresses import Host, address_towards
from kvd.peer.direct import runs
from kvd.peer.direct.landing import Landing
from kvd.peer.direct.threads import Threads
from kvd.v1 import peer_pb2 as pb

_IDLE_SECONDS = 60.0  # the source closes a connection sooner, unless it has died
_TOKEN_SECONDS = 1.0


class Receiver:
    """Listens on one of `ports`, or on any, from the first transfer on."""

    def __init__(self, access: Access, ports: range) -> None:
        self._access = access
        self._ports = ports
        self._id = secrets.token_bytes(runs.TOKEN_BYTES)
        self._threads = Threads("direct-receive")
        self._listeners: dict[Host, socket.socket] = {}
        self._landings: dict[bytes, Landing] = {}

    @contextmanager
    def expecting(self, source: Host, landing: Landing) -> Iterator[pb.Write.Direct]:
        """Let a source fill a landing, which is closed afterwards. It yields the way there."""
        self._landings[landing.token] = landing
        try:
            port = self._listener_towards(source).getsockname()[1]
            yield pb.Write.Direct(port=port, listener=self._id, token=landing.token)
        finally:
            del self._landings[landing.token]
            landing.close()

    def _listener_towards(self, source: Host) -> socket.socket:
        try:
            if (own := address_towards(source)) not in self._listeners:
                self._listeners[own] = listener = self._listen(own)
                listener.setblocking(False)
                # Or a closed connection would keep a port of the range from UCX for a minute.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                asyncio.get_running_loop().add_reader(listener, self._accept, listener)
        except OSError as error:
            raise PullFailed(
                f"no data port can be opened for {source} ({error}); check the network, and widen "
                "peer_data_ports"
            ) from None
        return self._listeners[own]

    def _listen(self, own: Host) -> socket.socket:
        family = socket.AF_INET if own.version == 4 else socket.AF_INET6
        first, *others = self._ports or [0]
        for port in reversed(others):  # UCX begins at the other end
            with suppress(OSError):
                return socket.create_server((str(own), port), family=family, backlog=1024)
        return socket.create_server((str(own), first), family=family, backlog=1024)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            connection, (host, *_) = listener.accept()
            if ipaddress.ip_address(host) in self._access.allowed:
                self._wait_for_token(connection)
            else:
                connection.close()

    def _wait_for_token(self, connection: socket.socket) -> None:
        """An idle connection takes no thread."""
        loop, fd = asyncio.get_running_loop(), connection.fileno()

        def wake() -> None:
            timer.cancel()
            loop.remove_reader(fd)
            self._threads.run(self._serve, connection).add_done_callback(
                lambda job: self._wait_for_token(connection) if job.result() else connection.close()
            )

        def expire() -> None:
            loop.remove_reader(fd)
            connection.close()

        timer = loop.call_later(_IDLE_SECONDS, expire)
        loop.add_reader(fd, wake)

    def _serve(self, connection: socket.socket) -> bool:
        """Take one transfer. If it fails, the close tells the source, which fails the pull."""
        with suppress(OSError):
            runs.prepare(connection, _TOKEN_SECONDS)
            if landing := self._landings.get(runs.read_exactly(connection, runs.TOKEN_BYTES)):
                landing.fill_from(connection)
                return True
        return False
