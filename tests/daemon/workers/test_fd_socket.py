"""The fd sockets' limit for each tenant."""

import asyncio
import socket
from contextlib import ExitStack
from types import SimpleNamespace

from kvd.daemon.workers import fd_socket
from kvd.daemon.workers.attachment import Attachment


def test_a_tenants_attachments_are_limited_and_nobody_elses_by_them(tmp_path, monkeypatch):
    monkeypatch.setattr(fd_socket, "_MAX_TENANT_ATTACHMENTS", 2)
    monkeypatch.chdir(tmp_path)
    transfers = SimpleNamespace(end_chain=lambda *_: None)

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
        await server.stop(0)

    with ExitStack() as stack:
        asyncio.run(run(stack))
