"""One gRPC call: its messages, deadline and status."""

import asyncio
import logging
import re
import string
import struct
import zlib
from collections.abc import AsyncIterator, Iterable
from inspect import isasyncgen
from typing import Any, NoReturn
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from kvd.daemon.rpc.buffers import new_buffer
from kvd.daemon.rpc.http2.stream import PIECE, Stream
from kvd.protocol.wire import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

_PREFIX = struct.Struct(">?I")  # whether a message is compressed, and its size
_GRPC = b"application/grpc"
_WINDOW_BITS = {b"deflate": zlib.MAX_WBITS, b"gzip": 16 + zlib.MAX_WBITS}
_HEADERS = [(b":status", b"200"), (b"content-type", _GRPC)]
_ENCODINGS = ("grpc-accept-encoding", "identity,deflate,gzip")
_TIMEOUT = re.compile(rb"(\d{1,18})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# What a status's text keeps as it is. Node's client would not decode punctuation.
_PLAIN = " " + string.punctuation.replace("%", "")
_TOO_LARGE = f"a message holds up to {MAX_MESSAGE_BYTES >> 20} MiB; send less in each"

Metadata = Iterable[tuple[str, str]]


class _Aborted(BaseException):
    """Leaves the handler of a call that has its status."""


class Call:
    """The context that a handler gets, with `read`, `write` and `abort` as in `grpc.aio`."""

    def __init__(self, stream: Stream, handler: grpc.RpcMethodHandler | None) -> None:
        self._stream, self._handler = stream, handler
        self._has_replied = False

    async def run(self) -> None:
        # Most calls end in this turn, and need no timer.
        self._timer: asyncio.Handle = asyncio.get_running_loop().call_soon(self._set_deadline)
        try:
            await self._serve()
        except _Aborted:
            pass
        except Exception:
            log.exception("a call failed")
        finally:
            self.end(StatusCode.UNKNOWN, "the call failed; see the daemon's log")
            self._timer.cancel()

    async def read(self) -> Any:
        """The next request, or `grpc.aio.EOF`. One that is left serialized is a memoryview."""
        await asyncio.sleep(0)  # thousands may be there already
        return await self._request()

    async def write(self, reply: Any) -> None:
        """Returns once the reply is sent. Raises ConnectionError if the call has ended."""
        if self._stream.is_over:
            raise ConnectionError("the call has ended")
        self._queue(reply)
        await self._stream.drain()
        await asyncio.sleep(0)

    async def abort(self, code: StatusCode, details: str = "", metadata: Metadata = ()) -> NoReturn:
        self.end(code, details, metadata)
        raise _Aborted

    def end(self, code: StatusCode, details: str = "", metadata: Metadata = ()) -> None:
        """Give the call its status, which follows what it has written, unless it has one."""
        if self._stream.is_over:
            return
        trailers = [] if self._has_replied else [*_HEADERS]
        trailers.append((b"grpc-status", b"%d" % code.value[0]))
        if text := quote(details, _PLAIN, errors="replace").strip():  # as any header must be
            trailers.append((b"grpc-message", text.encode()))
        trailers += ((name.encode(), value.encode()) for name, value in metadata)
        self._stream.finish(trailers)

    def _set_deadline(self) -> None:
        if timeout := _TIMEOUT.fullmatch(self._stream.headers.get(b"grpc-timeout", b"")):
            seconds = int(timeout[1]) * _SECONDS[timeout[2]]
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def _expire(self) -> None:
        if self._stream.outbox:  # no status can come in the middle of a message
            self._stream.cancel()
        self.end(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")

    async def _serve(self) -> None:
        if not self._stream.headers.get(b"content-type", b"").startswith(_GRPC):
            return self._stream.finish([(b":status", b"415")])
        if not (handler := self._handler):
            return self.end(StatusCode.UNIMPLEMENTED, "there is no such method; see kvd.proto")
        request = self._requests() if handler.request_streaming else await self._request()
        if request is grpc.aio.EOF:
            return self.end(StatusCode.INVALID_ARGUMENT, "the call has no message; send one")
        serve = handler.unary_unary or handler.unary_stream
        work = (serve or handler.stream_unary or handler.stream_stream)(request, self)
        if isasyncgen(work):
            async for reply in work:
                await self.write(reply)
        elif (reply := await work) is not None and not self._stream.is_over:
            self._queue(reply)
        self.end(StatusCode.OK)

    def _queue(self, reply: Any) -> None:
        serialize = self._handler and self._handler.response_serializer
        message = serialize(reply) if serialize else reply
        if not self._has_replied:
            self._has_replied = True
            self._stream.send_headers(_HEADERS)
        prefix = _PREFIX.pack(False, len(message))
        for part in [prefix, message] if len(message) > PIECE else [prefix + message]:
            self._stream.queue(part)

    async def _requests(self) -> AsyncIterator[Any]:
        while (request := await self.read()) is not grpc.aio.EOF:
            yield request

    async def _request(self) -> Any:
        if not (prefix := await self._stream.read(_PREFIX.size)):
            return grpc.aio.EOF
        is_compressed, size = _PREFIX.unpack(await self._whole(prefix, _PREFIX.size))
        if size > MAX_MESSAGE_BYTES:
            await self.abort(StatusCode.RESOURCE_EXHAUSTED, _TOO_LARGE)
        message = await self._whole(await self._stream.read(size), size)
        parse = self._handler and self._handler.request_deserializer
        try:
            message = await self._inflated(message) if is_compressed else message
            return parse(message) if parse else message
        except zlib.error as error:
            await self.abort(StatusCode.INTERNAL, f"cannot decompress the message ({error})")
        except DecodeError:
            await self.abort(StatusCode.INVALID_ARGUMENT, "the message is garbled; see kvd.proto")

    async def _whole(self, data: memoryview, size: int) -> memoryview:
        if len(data) < size:
            await self.abort(StatusCode.INTERNAL, "the call ends in the middle of a message")
        return data

    async def _inflated(self, message: memoryview) -> memoryview:
        if not (bits := _WINDOW_BITS.get(self._stream.headers.get(b"grpc-encoding", b""))):
            cure = "compress with gzip, with deflate or not at all"
            await self.abort(StatusCode.UNIMPLEMENTED, cure, [_ENCODINGS])
        trial, inflater, step = zlib.decompressobj(bits), zlib.decompressobj(bits), PIECE // 4
        piece = trial.decompress(message[:step], PIECE)
        if trial.eof and not trial.unused_data and len(message) <= step:  # most are small
            return memoryview(piece)
        whole, filled, taken = new_buffer(MAX_MESSAGE_BYTES), 0, 0
        self._stream.hold(len(message))
        while not inflater.eof:
            source = message[taken : taken + step]
            piece = inflater.decompress(source, step)
            if not source and not piece:
                raise zlib.error("it is cut short")
            if filled + len(piece) > len(whole):
                await self.abort(StatusCode.RESOURCE_EXHAUSTED, _TOO_LARGE)
            whole[filled : filled + len(piece)] = piece
            filled, taken = filled + len(piece), taken + len(source) - len(inflater.unconsumed_tail)
            self._stream.hold(len(piece))
            await asyncio.sleep(0)
        if inflater.unused_data or taken < len(message):
            raise zlib.error("more follows its end")
        self._stream.hold(-filled - len(message))
        return whole[:filled].toreadonly()
