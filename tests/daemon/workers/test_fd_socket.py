"""The fd sockets' limit for each tenant."""

import asyncio
import os
import socket
from contextlib import ExitStack
from types import SimpleNamespace

from kvd.daemon.workers import fd_socket
from kvd.daemon.workers.attachment import Attachment


def test_a_tenants_attachments_and_descriptors_are_limited_and_nobody_elses(tmp_path, monkeypatch):
    monkeypatch.setattr(fd_socket, "_MAX_TENANT_ATTACHMENTS", 2)
    monkeypatch.setattr(fd_socket, "_MAX_TENANT_FDS", 3)
    monkeypatch.chdir(tmp_path)
    transfers = SimpleNamespace(end_chain=lambda *_: asyncio.sleep(0))

    async def run(stack):
        loop, listeners, greeted = asyncio.get_running_loop(), {}, []
        for tenant in ("", "red", "blue"):
            listeners[tenant] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            listeners[tenant].bind(f"{tenant}.side")
            listeners[tenant].listen()
        server = fd_socket.FdServer(listeners, lambda *who: Attachment(*who, None, transfers))

        async def is_greeted(tenant):
            worker = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            worker.connect(f"{tenant}.side")
            worker.setblocking(False)
            greeted.append(worker)
            return bool(await loop.sock_recv(worker, 64))

        assert [await is_greeted("red") for _ in range(3)] == [True, True, False]
        assert all([await is_greeted(tenant) for tenant in ("blue", "", "", "")])
        greeted[0].shutdown(socket.SHUT_WR)
        assert not await loop.sock_recv(greeted[0], 64)
        assert await is_greeted("red")

        red, blue, operator, second_red = greeted[1], greeted[3], greeted[4], greeted[-1]
        stack.callback(os.close, memfd := os.memfd_create("pages"))
        for worker, count in (red, 3), (blue, 3), (operator, 4), (second_red, 1):
            socket.send_fds(worker, [b"F"], [memfd] * count)
            for attachment_id in list(server._open):
                server.receive(attachment_id)
        assert not await loop.sock_recv(second_red, 64)
        assert sorted(len(w.attachment.fds) for w in server._open.values()) == [0, 0, 3, 3, 4]
        await server.stop(0)

    with ExitStack() as stack:
        asyncio.run(run(stack))
