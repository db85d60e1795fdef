"""Inline calls: their messages are protobuf's, and together they take bounded memory."""

import asyncio
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from kvd.daemon.rpc.budget import Budget
from kvd.v1 import kvd_pb2 as pb
from kvd.v1.kvd_pb2_grpc import KvdStub
from tests.daemons import wait_until
from tests.raw import raw_model

MIB = 1 << 20


def test_many_large_calls_take_the_memory_of_one(daemon, name):
    def memory(field):
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) << 10

    def blocks(*more):
        keys = [*(bytes([n]) for n in range(40)), *more]
        return pb.Inline(model=raw_model(name, head_dim=8192), keys=keys)

    data = random.Random(0).randbytes(40 * MIB)
    with daemon.channel() as channel, ThreadPoolExecutor(10) as threads:
        stub, put = KvdStub(channel), pb.PutRequest(blocks=blocks(), data=data)

        def put_and_get(number):
            stub.Put(put)
            reply = stub.Get(pb.GetRequest(blocks=blocks(*[b"absent"] * (number % 2))))
            return reply.loaded == 40 and reply.data == data

        Path(f"/proc/{daemon.process.pid}/clear_refs").write_text("5")  # resets the peak
        before = memory("VmRSS")
        assert all(threads.map(put_and_get, range(10)))
    assert memory("VmHWM") - before < 7 * len(data)


def test_a_put_that_is_given_up_or_empty_frees_its_turn(daemon, name):
    def nothing():
        given_up.wait()
        yield from ()

    given_up = threading.Event()
    request = pb.PutRequest(blocks={"model": raw_model(name), "keys": [b"k"]}, data=bytes(1024))
    with daemon.channel() as channel:
        stub, streamed = KvdStub(channel), channel.stream_unary("/kvd.v1.Kvd/Put")
        stalled = streamed.future(nothing())
        assert stub.Get(pb.GetRequest(blocks=request.blocks)).loaded == 0
        stalled.cancel()
        given_up.set()
        with pytest.raises(grpc.RpcError, match="send one PutRequest"):
            streamed(iter([]))
        stub.Put(request, timeout=60)
        assert stub.Get(pb.GetRequest(blocks=request.blocks)).loaded == 1


def test_calls_start_in_order_and_one_that_stalls_is_passed():
    async def scenario():
        budget, started = Budget(10, timeout=0.05), []

        async def call(label, size, end):
            async with budget.take(size):
                started.append(label)
                await end.wait()

        never, soon = asyncio.Event(), asyncio.Event()
        stalled = asyncio.create_task(call("stalled", 99, never))
        others = asyncio.gather(call("large", 10, soon), call("small", 1, soon))
        await asyncio.sleep(0)
        assert started == ["stalled"]
        soon.set()
        await others
        assert started == ["stalled", "large", "small"] and not stalled.done()

    asyncio.run(scenario())


def test_each_stalled_call_has_half_the_turn_of_the_last(monkeypatch):
    async def scenario():
        budget, turns, loop = Budget(1, timeout=0.08), [], asyncio.get_running_loop()
        call_later = loop.call_later
        monkeypatch.setattr(loop, "call_later", lambda *a: turns.append(a[0]) or call_later(*a))
        async with budget.take(1), budget.take(1), budget.take(1):
            pass
        async with budget.take(1):
            assert turns == [0.08, 0.04, 0.02, 0.08]

    asyncio.run(scenario())


def test_replies_that_are_not_read_take_bounded_memory(daemon, name):
    blocks = pb.Inline(model=raw_model(name, head_dim=8192), keys=[b"k"] * 130)
    request = pb.GetRequest(blocks=blocks)
    small = pb.GetRequest(blocks={"model": blocks.model, "keys": [b"k"]})
    # A call that is read as a stream takes its reply only when asked, and this window stays small.
    options = [("grpc.http2.bdp_probe", 0)]
    with (
        daemon.channel() as channel,
        grpc.insecure_channel(f"unix:{daemon.socket}", options) as slow,
    ):
        stub = KvdStub(channel)
        stub.Put(pb.PutRequest(blocks=small.blocks, data=bytes(MIB)))
        unread = [slow.unary_stream("/kvd.v1.Kvd/Get")(request.SerializeToString()) for _ in "ab"]
        for call in unread:
            call.initial_metadata()
        with pytest.raises(grpc.RpcError, match="260 MiB of inline replies"):
            stub.Get(request)
        assert stub.Get(small).loaded == 1
        for call in unread:
            call.cancel()
        wait_until(lambda: not stub.Get.future(request).exception())
