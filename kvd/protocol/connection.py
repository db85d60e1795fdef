"""Unary calls to the local daemon, with gRPC's failures turned into kvd's errors."""

import math
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import grpc

from kvd import errors
from kvd.protocol import wire
from kvd.protocol.address import (
    FD_SOCKET_SUFFIX,
    checked_socket,
    default_socket,
    grpc_target,
    short_name,
)
from kvd.v1.kvd_pb2_grpc import KvdStub

T = TypeVar("T")

_OPTIONS = [
    *wire.CHANNEL_OPTIONS,
    # By default the wait between two tries grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.default_authority", "localhost"),
]
_ERRORS = {code: error for error, code in wire.STATUS_CODES.items()}


def running_future() -> "Future[Any]":
    """A future that cannot be cancelled, since the daemon would go on all the same."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Connection:
    """A gRPC channel to the daemon.

    It uses the synchronous API, since workers fork and have event loops of their own.
    """

    def __init__(self, path: "str | os.PathLike[str] | None", timeout: float) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise errors.InvalidRequest(f"timeout is {timeout!r}; give seconds above 0")
        self.path = checked_socket(default_socket() if path is None else path)
        self.timeout = timeout
        self._pid = os.getpid()
        self._closed = False
        self._channel = grpc.insecure_channel(grpc_target(self.path), _OPTIONS)
        self.stub = KvdStub(self._channel)

    def call(self, method: str, request: Any, *, patient: bool = False) -> Any:
        """Make a call and return its reply. A patient one waits for as long as the daemon lives."""
        try:
            self.check_usable()
            try:
                return getattr(self.stub, method)(
                    request, timeout=None if patient else self.timeout
                )
            except grpc.RpcError as error:
                if not self._is_back(error):
                    raise
            return getattr(self.stub, method)(request, timeout=self.timeout, wait_for_ready=True)
        except grpc.RpcError as error:
            raise self.translate(error) from None
        except ValueError:  # gRPC's word for a closed channel
            self.check_usable()
            raise

    def call_later(self, method: str, request: Any, convert: Callable[[Any], T]) -> "Future[T]":
        """Start a call that has no deadline. The future gets its converted reply."""
        future = running_future()

        def finish(call: Any) -> None:
            try:
                future.set_result(convert(call.result()))
            except grpc.RpcError as error:
                future.set_exception(self.translate(error))
            except grpc.FutureCancelledError:
                future.set_exception(errors.Unavailable("the client was closed; connect again"))

        self.check_usable()
        getattr(self.stub, method).future(request).add_done_callback(finish)
        return future

    def stream(self, method: str, request: Any) -> Any:
        """Start a call that has many replies, and no deadline. Its errors are still gRPC's."""
        try:
            return getattr(self.stub, method)(request)
        except ValueError:
            self.check_usable()
            raise

    def open_fd_socket(self) -> socket.socket:
        """Connect to the socket that carries descriptors."""
        fd_socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            fd_socket.settimeout(self.timeout)
            with short_name(self.path + FD_SOCKET_SUFFIX) as name:
                fd_socket.connect(name)
        except OSError as error:
            fd_socket.close()
            raise self.unreachable(error) from None
        return fd_socket

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise errors.Unavailable("this client was made before a fork; connect in this process")
        if self._closed:
            raise errors.Unavailable("the client is closed; connect again")

    def translate(self, error: Any) -> errors.Error:
        code, text = error.code(), error.details() or ""
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.Unavailable(
                f"kvd at {self.path} did not answer in {self.timeout} s; "
                "check that it is not stopped or overloaded"
            )
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return errors.Unavailable(
                f"the server at {self.path} does not know this call of protocol kvd.v1; "
                "run a kvd at least as new as the client"
            )
        answered = wire.OWN_ERROR in tuple(error.trailing_metadata() or ())
        if code in _ERRORS and (answered or code != grpc.StatusCode.UNAVAILABLE):
            return _ERRORS[code](text)
        return self.unreachable(text)

    def unreachable(self, cause: object) -> errors.Unavailable:
        if isinstance(cause, PermissionError) or "Permission denied" in str(cause):
            return errors.Unavailable(f"{self.path} may not be opened; join the group that owns it")
        # gRPC buries these two in a long text, which names the path twice more.
        usual = "Connection refused", "No such file or directory"
        cause = next((words for words in usual if words in str(cause)), cause)
        return errors.Unavailable(
            f"no kvd serves {self.path} ({cause}); start `kvd serve`, or point KVD_SOCKET at it"
        )

    def close(self) -> None:
        self._closed = True
        if os.getpid() == self._pid:
            self._channel.close()

    def _is_back(self, error: Any) -> bool:
        """Whether a daemon has come up while gRPC waits to try again."""
        if error.code() != grpc.StatusCode.UNAVAILABLE or "connect" not in error.details():
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return not probe.connect_ex(self.path)
