"""Serves /metrics and /healthz, on threads of its own, so that it answers for a stuck loop."""

import logging
import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.exposition import choose_encoder

from kvd.daemon.config.settings import DEFAULT_METRICS_LISTEN, host_and_port
from kvd.errors import Unavailable

log = logging.getLogger(__name__)

_MAX_THREADS = 32
_PATIENCE_SECONDS = 0.5  # for one of them


def start(listen: str, problem: Callable[[], str | None]) -> None:
    """Serve on the address `listen`. `problem` says why the daemon is not healthy."""
    if listen == "off":
        return
    address = DEFAULT_METRICS_LISTEN if listen == "auto" else listen
    try:
        server = _Server(*host_and_port(address), problem)
    except (OSError, UnicodeError) as error:
        text = f"metrics cannot be served on {address} ({error}); choose another --metrics-listen"
        if listen != "auto":
            raise Unavailable(text) from None
        log.warning("%s", text)
        return
    threading.Thread(target=server.serve_forever, args=(60,), name="metrics", daemon=True).start()
    log.info("metrics are at http://%s:%d/metrics", address.rpartition(":")[0], server.port)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, problem: Callable[[], str | None]) -> None:
        self.problem = problem
        self._served: set[socket.socket] = set()
        self._room = threading.Condition()
        both = not host and socket.has_dualstack_ipv6()
        found = socket.getaddrinfo(host or ("::" if both else "0.0.0.0"), port)
        # A name such as localhost has both kinds of address, and IPv4 sorts first.
        self.address_family, *_, address = min(found)
        super().__init__(address, _Handler)  # type: ignore[arg-type]
        self.port = self.socket.getsockname()[1]

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def process_request(self, request: Any, client_address: Any) -> None:
        """Wait for a thread. If all stay taken, their clients are cut off, or probes would fail."""

        def has_room() -> bool:
            return len(self._served) < _MAX_THREADS

        with self._room:
            while not self._room.wait_for(has_room, _PATIENCE_SECONDS):
                for stalled in self._served:
                    with suppress(OSError):
                        stalled.shutdown(socket.SHUT_RDWR)
            self._served.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._room:
            self._served.discard(request)
            self._room.notify()
        super().shutdown_request(request)

    def handle_error(self, *_: Any) -> None:
        log.exception("a scrape failed")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            log.debug("a scraper hung up")

    def do_GET(self) -> None:
        path, kind = self.path.partition("?")[0], "text/plain; charset=utf-8"
        if path == "/healthz":
            problem = self.server.problem()
            status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
            body = f"{problem or 'ok'}\n".encode()
        elif path in ("/metrics", "/"):
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            status, body = HTTPStatus.OK, encode(REGISTRY)
        else:
            status, body = HTTPStatus.NOT_FOUND, b"try /metrics or /healthz\n"
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass
