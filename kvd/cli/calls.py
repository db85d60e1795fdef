"""What the commands that talk to a running daemon share."""

import argparse
from contextlib import closing
from typing import Any

_TIMEOUT = 5.0


def add_socket(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--socket", metavar="PATH", help="by default KVD_SOCKET, else where `kvd serve` listens"
    )


def call(
    socket: str | None,
    method: str,
    *,
    patient: bool = False,
    extra_seconds: float = 0,
    **fields: Any,
) -> Any:
    """Call the daemon. It may take `extra_seconds` longer than usual, or if `patient`, any time."""
    # gRPC takes a while to load, and `kvd --help` does without.
    from kvd.protocol.connection import Connection
    from kvd.v1 import kvd_pb2

    with closing(Connection(socket, _TIMEOUT + extra_seconds)) as connection:
        request = getattr(kvd_pb2, f"{method}Request")(**fields)
        return connection.call(method, request, patient=patient)
