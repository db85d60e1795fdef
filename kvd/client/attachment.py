"""One attachment at the daemon: its fd socket and its stream of requests."""

import itertools
import logging
import math
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from kvd import errors
from kvd.client.reply import Reply
from kvd.client.streams import GrpcStream, SocketStream, Stream
from kvd.client.transfer import Transfer
from kvd.protocol import wire
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

log = logging.getLogger("kvd")

# Gives a request and its descriptors. A daemon attaches them within the context.
Offer = Callable[[Connection], AbstractContextManager[tuple[pb.AttachRequest, Sequence[int]]]]

_RETRY_SECONDS = 0.25
# After each refusal. A try may cost the daemon a CUDA context.
_BACK_OFF_SECONDS = (0.5, 1.0, 2.0, 8.0)
_fd_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_fd_sockets() -> None:
    # A child that kept them open would hide its parent's death from the daemon.
    for fd_socket in list(_fd_sockets):
        fd_socket.close()


os.register_at_fork(after_in_child=_close_fd_sockets)


def always(request: pb.AttachRequest, fds: Sequence[int]) -> Offer:
    return lambda _: nullcontext((request, fds))


class _Session:
    """An attachment with one run of the daemon."""

    def __init__(self, parent: Connection, offer: Offer) -> None:
        self.fd_socket = parent.open_fd_socket()
        _fd_sockets.add(self.fd_socket)
        # A channel of its own, so that it waits for no earlier failure's back-off.
        self.connection = Connection(parent.path, parent.timeout)
        try:
            self.id = self._greeting()
            with offer(self.connection) as (request, fds):
                request.attachment = self.id
                for start in range(0, len(fds), wire.FDS_PER_MESSAGE):
                    socket.send_fds(
                        self.fd_socket, [wire.FD_SOCKET_FDS], fds[start:][: wire.FDS_PER_MESSAGE]
                    )
                reply = self.connection.call("Attach", request, patient=True)
            self.drops_abandoned_puts: bool = reply.drops_abandoned_puts
            self.stream: Stream = (
                SocketStream(self.fd_socket, reply.fd_socket_layers)
                if reply.fd_socket_transfers
                else GrpcStream(self.connection)
            )
        except BaseException as error:
            self.fd_socket.close()
            self.connection.close()
            if isinstance(error, OSError):
                raise parent.unreachable(error) from None
            raise

    def hang_up(self) -> None:
        with suppress(OSError):
            self.fd_socket.shutdown(socket.SHUT_WR)

    def end(self, patient: bool) -> None:
        """After `hang_up`, returns when the daemon can no longer touch the pages.

        Only the fd socket's close proves that. Unless `patient`, the wait ends with the timeout.
        """
        self.stream.close()
        self.fd_socket.settimeout(None if patient else self.connection.timeout)
        with suppress(ConnectionError, TimeoutError):
            while self.fd_socket.recv(64):
                pass
        self.fd_socket.close()
        self.connection.close()

    def _greeting(self) -> bytes:
        greeting = self.fd_socket.recv(64)
        if (
            not greeting.startswith(wire.FD_SOCKET_MAGIC)
            or len(greeting) < 4 + wire.ATTACHMENT_ID_BYTES
        ):
            raise ConnectionError("it sent no greeting")
        if greeting[3] != wire.FD_SOCKET_VERSION:
            raise errors.Unavailable(
                f"the daemon speaks version {greeting[3]} of the fd socket and this client "
                f"{wire.FD_SOCKET_VERSION}; upgrade the older one"
            )
        return greeting[4 : 4 + wire.ATTACHMENT_ID_BYTES]


class Attachment:
    """Keeps tensors attached, through any number of the daemon's restarts.

    If a later daemon keeps refusing them, `replace` is told why. Once that has returned, no
    daemon is tried again.
    """

    def __init__(
        self,
        connection: Connection,
        offer: Offer,
        grace: float = 0.0,
        replace: Callable[[str], None] | None = None,
    ) -> None:
        self._connection, self._offer = connection, offer
        self._grace, self._replace = grace, replace
        self._session: _Session | None = _Session(connection, offer)
        self._drops_abandoned_puts = self._session.drops_abandoned_puts  # of the latest daemon
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._sent: dict[int, list[Future[None]]] = {}
        self._unsent: list[tuple[pb.TransferRequest, Reply]] = []
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="kvd-attachment", daemon=True)
        self._thread.start()

    def submit(self, transfer: Transfer) -> "Future[None]":
        """`send` a transfer. If it is the last one for other layers, only those travel."""
        if transfer.layers:
            self._connection.check_usable()
            with self._lock:
                session, request_id = self._session, next(self._ids)
                is_alone = not self._sent and not self._closing
                if session and is_alone and session.stream.repeat(request_id, transfer):
                    return self._expect(session, request_id, Reply())
        return self.send(transfer.message(), transfer)

    def send(self, message: pb.TransferRequest, origin: Transfer | None = None) -> "Future[None]":
        """Never blocks. The future ends only when the daemon has let go of the pages."""
        self._connection.check_usable()
        future = Reply()
        with self._lock:
            if self._closing:
                raise errors.InvalidRequest("the cache is closed; attach again")
            if self._session:
                self._post(self._session, message, future, origin)
            else:
                self._unsent.append((message, future))
                self._wake.set()
        return future

    def close(self) -> None:
        """Wait for the requests in flight, then detach."""
        with self._lock:
            self._closing = True
            self._end_if_idle()
            self._wake.set()
        # A future's callback runs on that thread, and may close the cache.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def abandon(self) -> bool:
        """Detach without waiting. True if no put can store what the pages hold from now on."""
        with self._lock:
            self._closing, session = True, self._session
            unsent, self._unsent = self._unsent, []
            if session:
                session.hang_up()
                session.stream.cancel()
            self._wake.set()
        _fail([future for _, future in unsent], errors.Unavailable("the cache was abandoned"))
        return self._drops_abandoned_puts

    def _post(
        self, session: _Session, message: pb.TransferRequest, future: Reply, origin: Transfer | None
    ) -> None:
        message.attachment, message.id = session.id, next(self._ids)
        self._expect(session, session.stream.send(message, not self._sent, origin), future)

    def _expect(self, session: _Session, request_id: int, future: Reply) -> Reply:
        if not self._sent:
            future.read = partial(self._read_own, session.stream, request_id)
        self._sent.setdefault(request_id, []).append(future)
        return future

    def _read_own(self, stream: Stream, request_id: int, future: Reply) -> None:
        def take() -> bool:
            with self._lock:
                # Else puts of further layers have joined it, or the session has ended.
                if self._sent.get(request_id) != [future] or not future.end_here():
                    return False
                del self._sent[request_id]
                self._end_if_idle()
                return True

        stream.read_done(request_id, take)

    def _end_if_idle(self) -> None:
        if self._closing and self._session and not self._sent:
            self._session.stream.cancel()

    def _run(self) -> None:
        while self._session:
            session = self._session
            self._read(session)
            with self._lock:
                self._session = None
                session.hang_up()
                lost = [future for futures in self._sent.values() for future in futures]
                self._sent = {}
            # A device's memory stays taken for as long as the daemon maps it.
            session.end(patient=bool(lost or self._grace))
            if lost:
                # A dying process's sockets may close before the driver has stopped its copies.
                time.sleep(self._grace)
            _fail(lost, self._connection.unreachable("it went away during the request"))
            self._attach_again()

    def _read(self, session: _Session) -> None:
        for reply in session.stream.replies():
            with self._lock:
                # A signal's exception may have come between a request's start and its entry.
                futures = self._sent.pop(reply.id, [])
                self._end_if_idle()
            for future in futures:
                if future.done():  # or between its end and its removal, in `_read_own`
                    continue
                if error := wire.transfer_error(reply):
                    future.set_exception(error)
                else:
                    future.set_result(None)

    def _attach_again(self) -> None:
        if not self._closing:
            log.warning("lost kvd at %s; attaching again when it is back", self._connection.path)
        failure: errors.Error = errors.Unavailable("the cache was closed; attach again")
        refusals, next_try = 0, 0.0
        while True:
            self._wake.clear()
            session = None
            if not self._closing and time.monotonic() >= next_try:
                try:
                    session = _Session(self._connection, self._offer)
                except errors.InvalidRequest as error:
                    failure, refusals = errors.Unavailable(str(error)), refusals + 1
                    next_try = self._after_refusal(refusals, str(error))
                except (errors.Error, OSError) as error:
                    failure = errors.Unavailable(str(error))
            with self._lock:
                closing, self._session = self._closing, session
                unsent, self._unsent = self._unsent, []
                if session:
                    self._drops_abandoned_puts = session.drops_abandoned_puts
                    for message, future in unsent:
                        self._post(session, message, future, None)
                    return self._end_if_idle()
            _fail([future for _, future in unsent], failure)
            if closing:
                return
            self._wake.wait(None if next_try == math.inf else _RETRY_SECONDS)

    def _after_refusal(self, count: int, reason: str) -> float:
        """The time of the next try."""
        if count == 1:
            log.warning("kvd at %s is back, but cannot attach: %s", self._connection.path, reason)
        if self._replace and count >= len(_BACK_OFF_SECONDS):
            with suppress(errors.Error, OSError, RuntimeError):  # the last is torch's
                self._replace(reason)
                return math.inf
        return time.monotonic() + _BACK_OFF_SECONDS[min(count, len(_BACK_OFF_SECONDS)) - 1]


def _fail(futures: "Sequence[Future[None]]", error: errors.Error) -> None:
    for future in futures:
        if not future.done():
            future.set_exception(type(error)(str(error)))
