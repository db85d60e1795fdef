"""The gRPC server, against grpcio's client and against one that stalls or garbles."""

import gzip
import os
import random
import struct
import tempfile
import zlib
from contextlib import closing, suppress

import grpc
import pytest

from kvd.daemon.rpc.http2 import connection
from kvd.daemon.rpc.http2.connection import MAX_CALLS
from tests.daemon.rpc.http2.rig import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    GOAWAY,
    GRANT,
    HEADERS,
    PING,
    RESET,
    SETTINGS,
    RawClient,
    Rig,
    begin,
    call,
    frame,
    message,
)
from tests.daemons import wait_until

MIB = 1 << 20
OK = {"grpc-status": "0"}


@pytest.fixture
def rig(request, caplog):
    """In the end it must hold nothing, and have logged no error."""
    limits = getattr(request, "param", {})
    with tempfile.TemporaryDirectory() as folder, closing(Rig(f"{folder}/s", **limits)) as rig:
        yield rig
        wait_until(lambda: not rig.server._connections and not rig.server._tasks)
        assert rig.server._held == 0
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def unhurried(monkeypatch):
    """No deadline can then pass between a call's headers and its message."""
    monkeypatch.setattr(connection, "_READ_SECONDS", 600)


@pytest.mark.parametrize("compression", grpc.Compression, ids=lambda each: each.name)
def test_messages_of_any_size_come_back(rig, compression):
    noise = random.Random(0).randbytes
    sizes = 0, 1, 65_536, 65_537, MIB // 4, MIB - 5, MIB - 4, 5 * MIB
    messages = [(noise(size // 8) + bytes(size))[:size] for size in sizes]
    with rig.channel() as channel:
        echo, chat = channel.unary_unary("/t/echo"), channel.stream_stream("/t/chat")
        calls = [echo.future(each, compression=compression) for each in messages]
        assert [each.result() for each in calls] == messages
        assert list(chat(iter(messages), compression=compression)) == messages
        wait_until(lambda: rig.server._held == 0)


def test_statuses_keep_their_text_and_trailers(rig):
    with rig.channel() as channel:
        for text in "", "100%25 plain", "a\r\nb \0 \N{SNOWMAN}", "".join(map(chr, range(1, 300))):
            error = channel.unary_unary("/t/fail").future(text.encode()).exception()
            assert (error.code(), error.details()) == (grpc.StatusCode.NOT_FOUND, text)
            assert ("more", "1") in error.trailing_metadata()
        absent = channel.unary_unary("/t/absent").future(bytes(3 * MIB))
        assert absent.code() == grpc.StatusCode.UNIMPLEMENTED
        assert channel.unary_unary("/t/echo")(b"on", metadata=[("a-bin", bytes(5000))]) == b"on"


def test_a_status_escapes_only_what_it_must(rig):
    with RawClient(rig.path) as client:
        client.send(call(1, "fail", message(" a; b, c: $/#?&=+@ 5% \xe9\n ".encode())))
        assert client.outcome()[1]["grpc-message"] == "a; b, c: $/#?&=+@ 5%25 %C3%A9%0A"


@pytest.mark.parametrize("rig", [{"most_bytes": 64 * (512 * MIB // MAX_CALLS)}], indirect=True)
def test_a_connection_full_of_waiting_calls_takes_under_half_of_the_limit(rig):
    with rig.channel() as channel:
        late, data = channel.unary_unary("/t/late"), bytes(MIB)
        calls = [late.future(data) for _ in range(64)]
        wait_until(lambda: len(rig.server._tasks) == 64 or calls[0].done())
        for _ in range(20):  # meanwhile the client sends all that it may
            channel.unary_unary("/t/echo")(b"")
        assert not any(each.done() for each in calls)
        for each in calls[1:]:
            each.cancel()
        wait_until(lambda: len(rig.server._tasks) == 1)
        rig.loop.call_soon_threadsafe(rig.go_on.set)
        assert int(calls[0].result()) == MIB


def test_a_call_too_many_is_refused_alone(rig):
    with RawClient(rig.path) as client:
        client.send(b"".join(begin(2 * n + 1, "echo") for n in range(MAX_CALLS + 2)))
        assert client.next(RESET) == client.next(RESET) == struct.pack(">I", 7)
        client.send(frame(DATA, 1, message(b"kept"), END_STREAM))
        assert client.outcome() == (message(b"kept"), OK)


def test_calls_past_the_limit_wait_their_turn(rig):
    with rig.channel() as channel:
        wait = channel.unary_unary("/t/wait")
        calls = [wait.future(b"%d" % number) for number in range(MAX_CALLS + 9)]
        wait_until(lambda: len(rig.server._tasks) == MAX_CALLS)
        rig.loop.call_soon_threadsafe(rig.go_on.set)
        assert [int(each.result()) for each in calls] == list(range(len(calls)))


@pytest.mark.parametrize("how", ["cancel", "hang up", "deadline"])
def test_a_call_that_is_given_up_is_cancelled(rig, how, unhurried):
    with RawClient(rig.path) as client:
        client.send(call(1, "wait", message(b""), {"grpc-timeout": "20m"} if "dead" in how else ()))
        assert rig.waiting.wait(60)
        if how == "cancel":
            client.send(frame(RESET, 1, struct.pack(">I", 8)))
        elif how == "hang up":
            client.socket.shutdown(2)
        else:
            assert client.outcome()[1]["grpc-status"] == "4"
        assert rig.cancelled.wait(60)


def test_a_deadline_in_the_middle_of_a_reply_resets_the_call(rig, unhurried):
    with RawClient(rig.path, window=3) as client:
        client.send(call(1, "hasty", message(b"reply"), {"grpc-timeout": "20000u"}))
        assert client.next(RESET) == struct.pack(">I", 8)


def test_bytes_may_come_and_go_one_at_a_time(rig):
    both = message(b"one") + message(b"") + message(b"two")
    with RawClient(rig.path, window=0) as client:
        padded = [frame(DATA, 1, bytes([2, byte, 0, 0]), flags=8) for byte in both]
        for byte in begin(1, "chat") + b"".join(padded) + frame(DATA, 1, b"", END_STREAM):
            client.send(bytes([byte]))
        for byte in both[:-2]:
            client.send(frame(GRANT, 1, struct.pack(">I", 1)))
            assert client.next(DATA) == bytes([byte])
        client.send(frame(SETTINGS, 0, struct.pack(">HI", 4, 2)))
        assert client.outcome() == (b"wo", OK)


def test_a_write_that_is_cancelled_is_sent_whole(rig):
    with RawClient(rig.path, window=7) as client:
        client.send(call(1, "hasty", message(b"the first")))
        start = client.next(DATA)
        client.send(frame(GRANT, 1, struct.pack(">I", 99)))
        rest, trailers = client.outcome()
    assert (start + rest, trailers) == (message(b"the first") + message(b"second"), OK)


def test_pings_are_answered_and_calls_outlive_their_clients_goaway(rig):
    with RawClient(rig.path) as client:
        client.send(begin(1, "echo") + frame(GOAWAY, 0, bytes(8)) + frame(PING, 0, b"12345678"))
        assert client.next(PING) == b"12345678"
        client.send(frame(DATA, 1, message(b"late"), END_STREAM))
        assert client.outcome() == (message(b"late"), OK)


def test_bad_messages_fail_only_their_call(rig):
    packer = zlib.compressobj(1)
    start = packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    packer = zlib.compressobj(9, wbits=-15)
    bomb = start + 256 * (packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH))
    cases = [
        (b"", "", "3", "no message"),
        (b"\0\0", "", "13", "middle"),
        (message(b"whole")[:-1], "", "13", "middle"),
        (struct.pack(">?I", False, 256 * MIB + 1), "", "8", "256 MiB"),
        (message(b"x", True), "snappy", "12", "gzip"),
        (message(b"garbled", True), "gzip", "13", "decompress"),
        (message(gzip.compress(b"whole")[:-1], True), "gzip", "13", "cut short"),
        (message(gzip.compress(b"half") * 2, True), "gzip", "13", "more follows"),
    ]
    with RawClient(rig.path) as client:
        for number, (body, encoding, status, words) in enumerate(cases):
            client.send(call(2 * number + 1, "echo", body, {"grpc-encoding": encoding}))
            _, trailers = client.outcome()
            assert trailers["grpc-status"] == status and words in trailers["grpc-message"]
        client.send(begin(95, "echo", {"grpc-encoding": "deflate"}))
        client.send(frame(DATA, 95, message(bomb, True)[:5]))
        client.next(GRANT)
        client.send(frame(DATA, 95, bomb, END_STREAM))
        assert client.outcome()[1]["grpc-status"] == "8"
        client.send(call(97, "echo", b"", {"content-type": "text/plain"}))
        assert client.outcome() == (b"", {":status": "415"})
        client.send(call(99, "echo", message(b"fine")))
        assert client.outcome() == (message(b"fine"), OK)


@pytest.mark.parametrize("rig", [{"most_bytes": 4 * MIB}], indirect=True)
@pytest.mark.parametrize("stalls", ["in requests", "in replies", "in headers"])
def test_a_client_that_holds_too_much_is_cut_off_alone(rig, stalls, caplog):
    count, each = {
        "in requests": (5, lambda n: begin(n, "echo") + frame(DATA, n, message(bytes(MIB))[:9])),
        "in replies": (50, lambda n: call(n, "echo", message(bytes(MIB // 10)))),
        "in headers": (600, lambda n: begin(n, "echo")),
    }[stalls]
    with rig.channel() as channel, RawClient(rig.path, window=0) as client:
        other = channel.unary_unary("/t/wait").future(b"kept")
        assert rig.waiting.wait(60)
        with suppress(ConnectionError):
            client.send(b"".join(map(each, range(1, 2 * count, 2))))
        assert client.next(GOAWAY)[4:] == struct.pack(">I", 11)
        rig.loop.call_soon_threadsafe(rig.go_on.set)
        assert other.result() == b"kept"
    assert "cut off a client" in caplog.text


def test_a_client_that_reads_no_answers_is_not_read(rig):
    with RawClient(rig.path) as client:
        client.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            for _ in range(1000):  # 17 MB
                client.send(frame(PING, 0, bytes(8)) * 1000)
        with rig.channel() as channel:
            assert channel.unary_unary("/t/echo")(b"served") == b"served"


@pytest.mark.parametrize(
    "start",
    [b"\xff\xff\xff" + bytes(6), frame(HEADERS, 1) + frame(CONTINUATION, 1, bytes(16_000)) * 5],
    ids=["data", "headers"],
)
def test_a_frame_that_is_too_large_is_not_waited_for(rig, start):
    with RawClient(rig.path) as client:
        client.send(start[:65_000])
        assert client.next(GOAWAY)[4:] == struct.pack(">I", 6)


def test_metadata_has_the_limit_of_grpcio(rig):
    with rig.channel() as channel:
        most = [("text", "~" * 8000), ("bytes-bin", b"\xff" * 5000)]
        assert channel.unary_unary("/t/echo")(b"kept", metadata=most) == b"kept"
    # Empty fields that are too long as they come, and indexed ones that are when decoded.
    for block, code in (bytes(3 * 5462), 6), (b"\x82" * 2000, 11):
        with RawClient(rig.path) as client:
            with suppress(ConnectionError):
                client.send(frame(HEADERS, 1, block, END_HEADERS))
            assert client.next(GOAWAY)[4:] == struct.pack(">I", code)


def test_garbled_frames_end_at_most_their_connection(rig):
    chance = random.Random(0)
    for _ in range(400):
        frames = []
        for stream in 1, 3, 5:
            frames += [
                begin(stream, chance.choice(["echo", "wait", "chat", "hasty", "absent"])),
                frame(DATA, stream, message(b"some text"), chance.randrange(2)),
            ]
        for _ in range(chance.randrange(4)):
            body = chance.randbytes(chance.choice([0, 4, 4, 5, 6, 8, 30]))
            extra = frame(chance.randrange(11), chance.randrange(7), body, chance.choice([0, 1, 5]))
            frames.insert(chance.randint(1, len(frames)), chance.choice([extra, *frames[:2]]))
        data = bytearray(b"".join(frames))
        for _ in range(chance.randrange(3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        with RawClient(rig.path, chance.choice([0, 9, 65535])) as client, suppress(OSError):
            client.send(data)
            client.next(SETTINGS)
            client.socket.shutdown(1)
            list(client.frames())
    with rig.channel() as channel:
        assert channel.unary_unary("/t/echo")(b"served") == b"served"


def test_a_stop_waits_for_calls_and_sends_new_ones_to_the_next_server(rig):
    with rig.channel() as channel:
        under_way = channel.unary_unary("/t/wait").future(b"done")
        assert rig.waiting.wait(60)
        states = []
        channel.subscribe(states.append)
        wait_until(lambda: grpc.ChannelConnectivity.READY in states)
        stopping = rig.run(rig.server.stop(200))
        wait_until(lambda: states[-1] != grpc.ChannelConnectivity.READY)
        echo = channel.unary_unary("/t/echo")
        assert echo.future(b"").code() == grpc.StatusCode.UNAVAILABLE
        patient = echo.future(b"next", wait_for_ready=True)
        rig.loop.call_soon_threadsafe(rig.go_on.set)
        assert under_way.result() == b"done"
        os.unlink(rig.path)
        with closing(Rig(rig.path)):
            assert patient.result() == b"next"
    stopping.result(60)


def test_a_stop_waits_until_the_last_reply_is_read(rig):
    with RawClient(rig.path) as client:
        client.send(call(1, "echo", message(b"last")))
        client.next(HEADERS)
        stopping = rig.run(rig.server.stop(200))
        assert client.outcome() == (message(b"last"), OK)
        assert client.next(GOAWAY) == struct.pack(">II", 1, 0)
        client.send(call(3, "echo", message(b"too late")))
        assert client.next(RESET) == struct.pack(">I", 7)
        assert not stopping.done()
    stopping.result(60)


def test_a_stop_cancels_calls_that_do_not_end(rig):
    with rig.channel() as channel:
        under_way = channel.unary_unary("/t/wait").future(b"")
        assert rig.waiting.wait(60)
        rig.run(rig.server.stop(0.01)).result()
        assert under_way.code() == grpc.StatusCode.UNAVAILABLE and rig.cancelled.wait(60)
