"""One pull's stream, on real gRPC."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from kvd.peer.heartbeat_stream import HeartbeatStream
from kvd.v1 import peer_pb2 as pb


@asynccontextmanager
async def channel_to(read):
    """To a server whose one method is /t/Read."""
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("t", {"Read": read})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        yield channel
    await server.stop(None)


def test_a_failure_is_told_although_a_heartbeat_was_cancelled_in_mid_write():
    """gRPC refused the second write, so a reader learnt no cause."""

    async def read(_, context):
        stream = HeartbeatStream(context, 60)
        await stream.send(b"offer")
        heartbeat = asyncio.ensure_future(stream.send(bytes(1 << 20)))
        for _ in range(3):
            await asyncio.sleep(0)
        heartbeat.cancel()
        await stream.send(b"failure")

    async def scenario():
        async with channel_to(grpc.unary_stream_rpc_method_handler(read)) as channel:
            replies = [reply async for reply in channel.unary_stream("/t/Read")(b"")]
        assert replies[-1][:8] == b"failure"

    asyncio.run(scenario())


@pytest.mark.parametrize("closes", [True, False])
def test_a_finished_call_ends_well_unless_the_other_end_keeps_it(closes):
    """A cancelled one leaks memory in gRPC."""

    async def read(_, context):
        await context.write(pb.FromSource(written=1).SerializeToString())
        assert await context.read() is grpc.aio.EOF
        if not closes:
            await asyncio.Future()

    async def scenario():
        async with channel_to(grpc.stream_stream_rpc_method_handler(read)) as channel:
            call = channel.stream_stream("/t/Read", None, pb.FromSource.FromString)()
            stream = HeartbeatStream(call, 60)
            assert (await stream.receive()).written == 1
            listening = asyncio.ensure_future(stream.receive())
            await asyncio.sleep(0)
            listening.cancel()
            stream.timeout = 60 if closes else 0.01
            stream.finish()
            code = await call.code()
        assert code == (grpc.StatusCode.OK if closes else grpc.StatusCode.CANCELLED)

    asyncio.run(scenario())
