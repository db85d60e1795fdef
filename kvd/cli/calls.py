"""What the commands that talk to a running daemon share."""

import argparse
from contextlib import closing
from typing import Any

_TIMEOUT = 5.0


def add_socket(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--socket", metavar="PATH", help="by default KVD_SOCKET, else where `kvd serve` listens"
    )


def call(socket: str | None, method: str, *, patient: bool = False, **fields: Any) -> Any:
    # gRPC takes a while to load, and `kvd --help` does without.
    from kvd.protocol.connection import Connection
    from kvd.v1 import kvd_pb2

    with closing(Connection(socket, _TIMEOUT)) as connection:
        request = getattr(kvd_pb2, f"{method}Request")(**fields)
        return connection.call(method, request, patient=patient)
