"""One client's HTTP/2 connection, which takes a short step in each turn of the event loop."""

import asyncio
import struct
import time
from collections.abc import Callable
from typing import Any

import jh2.events as events
from jh2.config import H2Configuration
from jh2.connection import H2Connection
from jh2.errors import ErrorCodes
from jh2.exceptions import FrameTooLargeError, ProtocolError
from jh2.hyperframe.frame import GoAwayFrame
from jh2.settings import SettingCodes, Settings

from kvd.daemon.rpc.http2.stream import PIECE, WINDOW, Stream

MAX_CALLS = 2048  # at once; a client keeps further ones waiting
# What a call may send before it is read. Thousands of puts may wait their turn with that much.
_FIRST_WINDOW = 128 << 10
_HEADER_BYTES = 16 << 10  # as in grpcio's server. A block of them is decoded in one step.
_SHARED_WINDOW = 1 << 29  # the streams' own windows are what holds a client back
_READ_SECONDS = 0.0005
_FRAME_BYTES = 16 << 10  # a smaller frame takes about as long to send
_PREFACE, _FRAME_HEAD = 24, 9  # their sizes
_DATA, _GOAWAY, _WINDOW_UPDATE, _CONTINUATION = 0, 7, 8, 9  # kinds of frame
_GRANT = struct.Struct(">5xII")  # a WINDOW_UPDATE, with its stream and bytes
_SETTINGS = {
    SettingCodes.MAX_CONCURRENT_STREAMS: MAX_CALLS,
    SettingCodes.MAX_HEADER_LIST_SIZE: _HEADER_BYTES,
    SettingCodes.INITIAL_WINDOW_SIZE: _FIRST_WINDOW,
    SettingCodes.MAX_FRAME_SIZE: WINDOW,
}
# Headers go no further than the call, which checks those that it uses.
_CONFIG = H2Configuration(
    client_side=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
)


class _Http2(H2Connection):
    MAX_CLOSED_STREAMS = 2 * MAX_CALLS  # that it remembers; the default of 65,536 takes megabytes


class Connection(asyncio.Protocol):
    """Gives each new stream to `serve`, and tells `hold` of each change in `held`."""

    def __init__(
        self,
        serve: Callable[[Stream], None],
        hold: Callable[[int], None],
        everyone: "set[Connection]",
    ) -> None:
        self.streams: dict[int, Stream] = {}
        self.held = 0  # bytes that its streams keep
        self._serve, self._hold, self._everyone = serve, hold, everyone
        self.h2 = _Http2(_CONFIG)
        self.h2.local_settings = Settings(client=False, initial_values=_SETTINGS)
        self.h2.max_inbound_frame_size = WINDOW
        self.h2.decoder.max_header_list_size = _HEADER_BYTES
        self._unread = memoryview(b"")
        # The frame that is arriving, with the size of those that it continues.
        self._kind, self._size, self._lacking = _DATA, 0, _PREFACE
        self._senders: dict[int, Stream] = {}  # in the order of their turns
        self._is_full = False
        self._last_id: int | None = None  # of its calls, once it takes no more
        self._next_step: asyncio.Handle | None = None

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._everyone.add(self)
        self.h2.initiate_connection()
        # For a call too many, h2 would end all the others.
        lenient = _SETTINGS | {SettingCodes.MAX_CONCURRENT_STREAMS: MAX_CALLS + 1}
        self.h2.local_settings = Settings(client=False, initial_values=lenient)
        self.h2.increment_flow_control_window(_SHARED_WINDOW)
        self.flush()

    def connection_lost(self, _: Exception | None) -> None:
        self._everyone.discard(self)
        for stream in list(self.streams.values()):
            stream.close()

    def data_received(self, data: bytes) -> None:
        self._unread = memoryview(bytes(self._unread) + data)
        if not self._next_step:
            self._step()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._step_soon()

    def hold(self, more: int) -> None:
        self.held += more
        self._hold(more)

    def send(self, stream: Stream) -> None:
        """Send what the stream has queued, in its turn."""
        self._senders[stream.id] = stream
        if not self._next_step:
            self._send()

    def forget(self, stream: Stream) -> None:
        del self.streams[stream.id]
        self._senders.pop(stream.id, None)

    def flush(self) -> None:
        if (data := self.h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)

    def dismiss(self) -> None:
        """Tell the client to finish its calls and hang up. After h2's GOAWAY none could finish."""
        self._last_id = self.h2.highest_inbound_stream_id
        if not self._transport.is_closing():
            self._transport.write(GoAwayFrame(last_stream_id=self._last_id).serialize())

    def close(self, code: ErrorCodes = ErrorCodes.NO_ERROR) -> None:
        self.h2.close_connection(code, last_stream_id=self._last_id)
        self.flush()
        self._transport.close()
        self.connection_lost(None)

    def _step_soon(self) -> None:
        self._next_step = self._next_step or asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        self._next_step = None
        if self._transport.is_closing():
            return
        try:
            has_read_all = self._read()
        except ProtocolError as error:
            return self.close(error.error_code)
        if has_read_all:
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()
            if not self._is_full:
                self._step_soon()
        self._send()

    def _read(self) -> bool:
        """Give h2 a frame at a time, since one read may bring thousands of calls.

        A frame may need an answer, so none is read while the client takes no answers.
        """
        until = time.monotonic() + _READ_SECONDS
        while len(unread := self._unread) >= (1 if self._lacking else _FRAME_HEAD):
            if self._is_full or time.monotonic() > until:
                return False
            if not self._lacking:
                self._begin_frame(unread[3], _FRAME_HEAD + int.from_bytes(unread[:3], "big"))
            piece, self._unread = unread[: self._lacking], unread[self._lacking :]
            self._lacking -= len(piece)
            if self._kind == _WINDOW_UPDATE and len(piece) == self._size == _GRANT.size:
                self._widen(*_GRANT.unpack(piece))
            elif self._kind != _GOAWAY:  # a client's calls go on after it, but h2 would stop
                for event in self._events(piece):
                    self._handle(event)
        if self.h2.inbound_flow_control_window < _SHARED_WINDOW:
            self.h2.increment_flow_control_window(_SHARED_WINDOW)
        return True

    def _begin_frame(self, kind: int, size: int) -> None:
        self._kind, self._lacking = kind, size
        self._size = size + (self._size if kind == _CONTINUATION else 0)
        if self._size > _FRAME_HEAD + (WINDOW if kind == _DATA else _HEADER_BYTES):
            raise FrameTooLargeError  # h2 would first take in all of it

    def _widen(self, stream_id: int, more: int) -> None:
        """grpcio widens two windows with each call, for which h2 would take a tenth of the call."""
        if not stream_id:
            self.h2.outbound_flow_control_window += more
        elif stream := self.streams.get(stream_id):
            self.h2.streams[stream_id].outbound_flow_control_window += more
            if stream.outbox:
                self._senders[stream_id] = stream

    def _events(self, data: memoryview) -> list[Any]:
        try:
            return self.h2.receive_data(data)
        except ProtocolError:
            raise
        except BaseException as error:  # its Rust code may panic at garbled headers
            raise ProtocolError from error

    def _handle(self, event: Any) -> None:
        kind = type(event)
        if kind is events.RequestReceived:
            if self._last_id is not None or len(self.streams) >= MAX_CALLS:
                return self.h2.reset_stream(event.stream_id, ErrorCodes.REFUSED_STREAM)
            self.streams[event.stream_id] = Stream(self, event.stream_id, event.headers)
            self._serve(self.streams[event.stream_id])
        elif kind is events.RemoteSettingsChanged:  # which may widen every window
            self._senders.update(self.streams)
        elif stream := self.streams.get(getattr(event, "stream_id", 0)):
            if kind is events.DataReceived:
                stream.receive(event.data)
            elif kind is events.StreamEnded:
                stream.receive_end()
            elif kind is events.StreamReset:
                stream.close()
            elif kind is events.WindowUpdated:
                self._senders[stream.id] = stream

    def _send(self) -> None:
        room, senders = PIECE, self._senders
        while senders and not self._is_full and self.h2.outbound_flow_control_window > 0:
            if room <= 0:
                self._step_soon()
                break
            stream = senders.pop(next(iter(senders)))
            sent = stream.send_frame()
            if sent and stream.outbox:
                senders[stream.id] = stream
            room -= max(sent, _FRAME_BYTES)
        self.flush()
