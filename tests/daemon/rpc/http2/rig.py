"""A server with simple handlers on a thread, and a client that writes HTTP/2 by hand."""

import asyncio
import socket
import struct
import threading

import grpc
import uvloop
from jh2.hpack import Decoder

from kvd.daemon.rpc.http2.server import Server

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, GRANT, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM, END_HEADERS = 1, 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Rig:
    def __init__(self, path, **limits):
        self.path, self.server = str(path), Server(**limits)
        self.waiting, self.cancelled = threading.Event(), threading.Event()
        self.go_on = asyncio.Event()
        handlers = {
            "echo": grpc.unary_unary_rpc_method_handler(self._echo),
            "wait": grpc.unary_unary_rpc_method_handler(self._wait),
            "late": grpc.stream_unary_rpc_method_handler(self._late),
            "fail": grpc.unary_unary_rpc_method_handler(self._fail),
            "chat": grpc.stream_stream_rpc_method_handler(self._chat),
            "hasty": grpc.unary_stream_rpc_method_handler(self._hasty),
        }
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", handlers)])
        self.loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(self.path)
        self.run(self._start(listener)).result()

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def channel(self):
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        options += [("grpc.initial_reconnect_backoff_ms", 100)]
        return grpc.insecure_channel(f"unix:{self.path}", options)

    def close(self):
        self.run(self.server.stop(0)).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _start(self, listener):
        self.server.start(listener)

    async def _echo(self, request, _):
        return bytes(request)

    async def _wait(self, request, _):
        self.waiting.set()
        try:
            await self.go_on.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return bytes(request)

    async def _late(self, _, call):
        """Waits before it reads, as a put does for its turn."""
        await self.go_on.wait()
        return b"%d" % len(await call.read())

    async def _fail(self, request, call):
        await call.abort(grpc.StatusCode.NOT_FOUND, bytes(request).decode(), [("more", "1")])

    async def _chat(self, requests, _):
        async for request in requests:
            yield bytes(request)

    async def _hasty(self, request, call):
        """Gives up on its first reply."""
        first = asyncio.gather(call.write(bytes(request)), return_exceptions=True)
        first.add_done_callback(lambda done: done.exception())
        await asyncio.sleep(0)
        first.cancel()
        await call.write(b"second")


def frame(kind, stream, body=b"", flags=0):
    return len(body).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + body


def begin(stream, method, more=()):
    """A call's headers, each a literal that is not indexed."""
    fields = {":method": "POST", ":scheme": "http", ":path": f"/t/{method}"}
    fields |= {"content-type": "application/grpc", **dict(more)}
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items())
    return frame(HEADERS, stream, block.encode(), END_HEADERS)


def message(data, compressed=False):
    return struct.pack(">?I", compressed, len(data)) + data


def call(stream, method, body, more=()):
    return begin(stream, method, more) + frame(DATA, stream, body, END_STREAM)


class RawClient:
    def __init__(self, path, window=65535):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(path)
        self.socket.settimeout(60)
        self._file, self._decoder = self.socket.makefile("rb"), Decoder()
        self.send = self.socket.sendall
        self.send(PREFACE + frame(SETTINGS, 0, struct.pack(">HI", 4, window)))

    def frames(self):
        while head := self._file.read(9):
            kind, flags, _ = struct.unpack(">BBI", head[3:])
            body = self._file.read(int.from_bytes(head[:3], "big"))
            yield kind, flags, dict(self._decoder.decode(body)) if kind == HEADERS else body

    def next(self, wanted):
        return next(body for kind, _, body in self.frames() if kind == wanted)

    def outcome(self):
        """The bytes and the trailers of the next call to end."""
        data = b""
        for kind, flags, body in self.frames():
            if kind == DATA:
                data += body
            elif kind == HEADERS and flags & END_STREAM:
                return data, body

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()
