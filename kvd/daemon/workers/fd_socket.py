"""The fd socket. It brings descriptors and requests, and tells each end of the other's death."""

import asyncio
import logging
import os
import secrets
import select
import socket
import stat
import struct
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from kvd.daemon.workers.attachment import Attachment
from kvd.daemon.workers.socket_requests import SocketRequests
from kvd.errors import Unavailable
from kvd.geometry.limits import MAX_TENSORS
from kvd.protocol import wire
from kvd.system.process import exit_now

log = logging.getLogger(__name__)

_CREDENTIALS = struct.Struct("iII")
_FD = struct.Struct("i")
_RECEIVING = (
    wire.FD_SOCKET_PACKET_BYTES,
    socket.CMSG_LEN(wire.FDS_PER_MESSAGE * _FD.size),
    socket.MSG_CMSG_CLOEXEC,
)
_TRUNCATED = int(socket.MSG_TRUNC | socket.MSG_CTRUNC)
_MEMORY_KINDS = (stat.S_IFREG, stat.S_IFCHR)  # NVIDIA's descriptors are of /dev/nvidiactl
# So that one tenant's leak leaves descriptors for the others. The operator has no limit.
_MAX_TENANT_ATTACHMENTS = 4096
_MAX_TENANT_FDS = 8 * MAX_TENSORS  # that have been sent, and wait for an Attach


class _Worker(NamedTuple):
    connection: socket.socket
    attachment: Attachment
    requests: SocketRequests


class FdServer:
    """Serves each tenant's fd socket. `new_attachment` takes a process, its user and its tenant."""

    def __init__(
        self,
        listeners: Mapping[str, socket.socket],
        new_attachment: Callable[[int, int, str], Attachment],
    ) -> None:
        self._listeners = listeners
        self._new_attachment = new_attachment
        self._loop = asyncio.get_running_loop()
        self._open: dict[bytes, _Worker] = {}
        self._counts: Counter[str] = Counter()  # of the open ones, by tenant
        self._closing: set[asyncio.Task[None]] = set()
        self._accepting = [asyncio.create_task(self._accept(tenant)) for tenant in listeners]

    @property
    def attachments(self) -> list[Attachment]:
        return [worker.attachment for worker in self._open.values() if worker.attachment.endpoint]

    def find(self, attachment_id: bytes, tenant: str) -> Attachment:
        if attachment_id not in self._open or self._open[attachment_id].attachment.tenant != tenant:
            raise Unavailable(
                "the daemon does not know this attachment; it has closed, or was made with an "
                "earlier daemon, so attach again"
            )
        return self._open[attachment_id].attachment

    def receive(self, attachment_id: bytes) -> None:
        """Take in the descriptors that the worker has sent so far, and one other packet."""
        while attachment_id in self._open:
            connection, attachment, requests = self._open[attachment_id]
            try:
                data, controls, flags, _ = connection.recvmsg(*_RECEIVING)
            except BlockingIOError:
                return
            except OSError:
                data, controls, flags = b"", [], 0
            if not controls and not flags & _TRUNCATED:
                return None if requests.take(data) else self._detach(attachment_id)
            rights = (raw for _, kind, raw in controls if kind == socket.SCM_RIGHTS)
            fds = [fd for raw in rights for (fd,) in _FD.iter_unpack(raw)]
            attachment.fds += fds
            if flags & socket.MSG_CTRUNC:
                log.error(
                    "a worker's descriptors were lost; raise the daemon's limit on open files"
                )
            too_many = flags & socket.MSG_CTRUNC or (fds and self._has_too_many_fds(attachment))
            # A worker that sent its own end of this socket would never be seen to die.
            files = all(stat.S_IFMT(os.fstat(fd).st_mode) in _MEMORY_KINDS for fd in fds)
            if flags & socket.MSG_TRUNC:
                requests.refuse(f"a packet has over {_RECEIVING[0]} bytes; send it in parts")
            elif not files:
                requests.refuse("a descriptor is of no memory; send memfds or VMM allocations")
            if too_many or not files or flags & socket.MSG_TRUNC:
                self._detach(attachment_id)
            elif data != wire.FD_SOCKET_FDS or not fds:  # empty ones could go on for ever
                return None if requests.take(data) else self._detach(attachment_id)

    async def stop(self, patience: float) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        for listener in self._listeners.values():
            listener.close()
        for attachment_id in list(self._open):
            self._detach(attachment_id, patience)
        await asyncio.gather(*self._closing)

    def _has_too_many_fds(self, attachment: Attachment) -> bool:
        tenant = attachment.tenant
        own = (w.attachment for w in self._open.values() if w.attachment.tenant == tenant)
        if tenant and sum(len(one.fds) for one in own) > _MAX_TENANT_FDS:
            log.warning("the tenant %s has sent too many descriptors, so one worker goes", tenant)
            return True
        return len(attachment.fds) > MAX_TENSORS

    async def _accept(self, tenant: str) -> None:
        self._listeners[tenant].setblocking(False)
        while True:
            try:
                connection, _ = await self._loop.sock_accept(self._listeners[tenant])
            except OSError as error:
                log.error("cannot accept a worker (%s); raise the limit on open files", error)
                await asyncio.sleep(1)
            else:
                self._greet(connection, tenant)

    def _greet(self, connection: socket.socket, tenant: str) -> None:
        if tenant and self._counts[tenant] >= _MAX_TENANT_ATTACHMENTS:
            log.warning("the tenant %s has too many attachments, so one is refused", tenant)
            return connection.close()
        attachment_id = secrets.token_bytes(wire.ATTACHMENT_ID_BYTES)
        try:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            connection.send(wire.FD_SOCKET_MAGIC + bytes([wire.FD_SOCKET_VERSION]) + attachment_id)
        except OSError:
            return connection.close()
        pid, uid, _ = _CREDENTIALS.unpack(peer)
        attachment = self._new_attachment(pid, uid, tenant)
        attachment.has_left = _shutdown_check(connection)
        requests = SocketRequests(connection, attachment, partial(self._read, attachment_id))
        self._open[attachment_id] = _Worker(connection, attachment, requests)
        self._counts[tenant] += 1
        self._read(attachment_id, True)

    def _read(self, attachment_id: bytes, wanted: bool) -> None:
        if worker := self._open.get(attachment_id):
            if wanted:
                self._loop.add_reader(worker.connection.fileno(), self.receive, attachment_id)
            else:
                self._loop.remove_reader(worker.connection.fileno())

    def _detach(self, attachment_id: bytes, patience: float = 0.0) -> None:
        self._read(attachment_id, False)
        connection, attachment, _ = self._open.pop(attachment_id)
        self._counts[attachment.tenant] -= 1
        task = asyncio.create_task(_close(connection, attachment, patience))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)


def _shutdown_check(connection: socket.socket) -> Callable[[], bool]:
    """Asks the kernel, since after a pause the loop may hear of a copy's end first."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return lambda: bool(poller.poll(0))


async def _close(connection: socket.socket, attachment: Attachment, patience: float) -> None:
    # The close tells the worker that its pages are its own again, so it must come last.
    try:
        await attachment.close(patience)
    except Exception:
        log.exception("a worker's memory could not be let go; ending, so that it is")
        exit_now(1)
    connection.close()
