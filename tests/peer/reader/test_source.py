"""The reader's end of the protocol, against a node whose answers the test gives."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest

import kvd
from kvd.fetch.source import Copy, Query
from kvd.geometry.model import space_of
from kvd.geometry.piece import Frame, Piece
from kvd.peer.reader.source import PeerSource
from kvd.store import pack_keys
from kvd.v1 import peer_pb2 as pb

MODEL = kvd.Model("m", block_tokens=8, layers=1, kv_heads=1, head_dim=64, dtype="int32")
SPACE = space_of(MODEL, None)
FRAME = Frame(SPACE, SPACE.whole, "HND")
COPY = Copy(Piece(FRAME, 1, 8), FRAME, np.array([0]), np.array([4096]))


def test_writes_go_one_at_a_time_and_a_late_answer_passes_for_no_other():
    async def scenario():
        sent, answers = asyncio.Queue(), asyncio.Queue()
        stream = SimpleNamespace(write=sent.put, read=answers.get, cancel=Mock())
        dialer = SimpleNamespace(call=lambda _, use, __: use(SimpleNamespace(Read=lambda: stream)))
        agent = Mock(metadata=AsyncMock(return_value=[b"lane"]))
        transports = Mock()
        transports.agents.towards = lambda *_: Mock(in_use=lambda: nullcontext(agent))
        source = PeerSource(dialer, transports, Mock(), Mock(), "", 600)
        query = Query(MODEL, [SPACE], pack_keys([b"key"]))
        call = asyncio.create_task(source.offer(query, Mock()))
        assert (await sent.get()).HasField("open")
        first, second, third = (asyncio.create_task(source.fill([COPY])) for _ in range(3))
        assert (await sent.get()).HasField("write") and sent.empty()
        answers.put_nowait(pb.FromSource(written=COPY.size))
        await first
        assert (await sent.get()).HasField("write") and not second.done()
        second.cancel()
        await asyncio.wait([second])
        answers.put_nowait(pb.FromSource(written=COPY.size))
        with pytest.raises(kvd.PullFailed, match="cut short"):
            await third
        assert sent.empty()
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)

    asyncio.run(asyncio.wait_for(scenario(), 200))
