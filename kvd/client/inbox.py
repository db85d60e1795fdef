"""Replies on the fd socket. The attachment's thread reads them, or a caller who waits for one."""

import os
import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from kvd.client.reply import READ_SECONDS
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb

_PEEK = int(socket.MSG_PEEK | socket.MSG_DONTWAIT)
# After one or two of these, the reader takes over from a waiter that a signal's handler holds up.
_STALL_SECONDS = 0.5


class Inbox:
    """`streams.Stream` says what its methods do."""

    def __init__(self, fd_socket: socket.socket) -> None:
        self._socket = fd_socket
        self.awaited = 0  # the id of a request that is alone, until a thread reads for it
        self._waiter = self._seen_waiter = 0  # the id of one whose waiter reads for it
        self._is_polled = False  # by a waiter, even one that has lost its place
        self._reading = threading.Lock()
        # To shut the socket down for reading would look like the daemon's close.
        self._cancelled = os.eventfd(0)
        self._reader_poll, self._waiter_poll = select.epoll(), select.poll()
        for source in (fd_socket, self._cancelled):
            self._reader_poll.register(source, select.EPOLLIN)
            self._waiter_poll.register(source, select.POLLIN)

    def read_done(self, request_id: int, take: Callable[[], bool]) -> None:
        is_waiter = False
        try:
            with self._reading:
                if self.awaited != request_id or self._is_polled:
                    return
                is_waiter = self._is_polled = True
                self.awaited, self._waiter = 0, request_id
                self._reader_poll.modify(self._socket, 0)
            done = wire.done_packet(request_id)
            # Outside the lock, since a signal's handler that runs in here may need the reader.
            self._waiter_poll.poll(READ_SECONDS * 1e3)
            with self._reading:
                # It stays in the socket until it is taken, so that no exception loses it.
                if self._waiter and self._socket.recv(len(done) + 1, _PEEK) == done and take():
                    self._socket.recv(1)
                    self._end_wait()
        except (BlockingIOError, ConnectionResetError):  # an alarm's TimeoutError must pass
            pass
        finally:
            if is_waiter:
                self._is_polled = False
            if is_waiter and self._waiter:
                with self._reading:
                    if self._waiter == request_id:
                        self._end_wait()

    def replies(self) -> Iterator[pb.TransferReply]:
        with suppress(OSError):
            while self._cancelled not in (ready := dict(self._reader_poll.poll(_STALL_SECONDS, 2))):
                with self._reading:
                    if not ready:
                        self._take_over()
                        continue
                    if self._waiter and select.EPOLLIN in ready.values():
                        continue  # the socket is the waiter's, unless it has been closed
                    try:
                        packet = self._socket.recv(wire.FD_SOCKET_PACKET_BYTES, socket.MSG_DONTWAIT)
                    except BlockingIOError:  # its waiter has read it
                        continue
                    self.awaited = 0
                if not packet.startswith(wire.FD_SOCKET_REPLY):
                    return
                yield pb.TransferReply.FromString(packet[1:])

    def cancel(self) -> None:
        os.eventfd_write(self._cancelled, 1)

    def close(self) -> None:
        with self._reading:
            self.awaited = self._waiter = 0
            self._reader_poll.close()
            os.close(self._cancelled)

    def _take_over(self) -> None:
        """Watch the socket again, unless its waiter has come since the last call."""
        if self._waiter in (0, self._seen_waiter):
            self._end_wait()
        self._seen_waiter = self._waiter

    def _end_wait(self) -> None:
        self._waiter = 0
        self._reader_poll.modify(self._socket, select.EPOLLIN)
