"""A worker that leaves while its put is being copied, before the daemon's loop hears of it."""

import asyncio
import socket
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import kvd
from kvd.daemon.workers.fd_socket import FdServer
from kvd.daemon.workers.transfers import Endpoint
from kvd.geometry.layout import dense_tensor, layout_of
from kvd.geometry.model import space_of
from kvd.geometry.request import request_of
from tests.daemon.pools import MODELS, OpenPool, keys_of, words_of


@pytest.mark.parametrize("leaves", [False, True])
def test_a_put_is_stored_only_if_its_worker_stayed(tmp_path, leaves):
    space, words = space_of(MODELS[0], None), words_of(MODELS[0], [1])
    tensor = dense_tensor(words.ctypes.data, [*words.shape, 1], 8)
    layout = layout_of(space, kvd.Shard(), "BLDN", [[tensor]])
    pool, attachment = OpenPool(tmp_path / "pool", 16 << 20, None), MagicMock(fds=[])

    async def put(listener, worker):
        async def copy(*_):
            if leaves:
                worker.shutdown(socket.SHUT_WR)

        attachment.close = lambda _: asyncio.sleep(0)
        attachment.endpoint = None
        server = FdServer({"": listener}, lambda *_: attachment)
        worker.connect(listener.getsockname())
        await asyncio.to_thread(worker.recv, 64)
        mover = SimpleNamespace(run=copy, dma_run=0)
        endpoint = Endpoint(layout, mover, "shared", None, attachment.has_left)
        request = request_of(layout, 1, np.arange(1), None, None, True)
        try:
            await pool.transfers.put(endpoint, keys_of([1]), request)
        finally:
            await server.stop(0)

    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as worker:
        listener.bind("")
        listener.listen()
        if leaves:
            with pytest.raises(kvd.Unavailable, match="detached"):
                asyncio.run(put(listener, worker))
        else:
            asyncio.run(put(listener, worker))
    assert bool(pool.store.usage().stored) is not leaves
    pool.check_books()
    pool.close()
