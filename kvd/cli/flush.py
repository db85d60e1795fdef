"""Wait until every whole block in the pool is on disk."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

from kvd.cli.calls import add_socket, call
from kvd.errors import InvalidRequest, Unavailable
from kvd.system.units import parse_seconds, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", default="60s", metavar="TIME", help="when to give up (default: 60s)"
    )
    add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        timeout = parse_seconds(arguments.timeout)
    except ValueError as error:
        raise InvalidRequest(f"--timeout is {arguments.timeout!r}: {error}") from None
    status = call(arguments.socket, "Status")
    # An older daemon reports no drives either.
    if not status.drives:
        raise InvalidRequest(
            f"kvd {plain(status.version)} has no disk, so nothing was written; start it with "
            "disk_path and disk_size, after an upgrade if it lacks those settings"
        )
    began = time.monotonic()
    left = call(arguments.socket, "Flush", extra_seconds=timeout, timeout=timeout).unwritten_blocks
    if left:
        timed_out = time.monotonic() - began >= timeout
        cure = "; ".join(_causes(call(arguments.socket, "Status"), timed_out))
        raise Unavailable(f"{left} block{'s' * (left != 1)} left unwritten; {cure}")
    print("every whole block in the pool is on disk")
    return 0


def _causes(status: Any, timed_out: bool) -> Iterator[str]:
    """Why a flush left blocks unwritten, with the cures."""
    failed = [drive for drive in status.drives if drive.problem]
    yield from (plain(f"{drive.path}: {drive.problem}") for drive in failed)
    if len(failed) == len(status.drives):
        return
    if timed_out:
        doing = "an index was still being read" if status.disk_loading else "the time ran out"
        yield f"{doing}, so flush again, or raise --timeout"
    else:
        yield "disk_write_limit is used up (by default disk_size a day), so wait or raise it"
        yield "or disk_size has no room for them, so raise that"
        yield "or new puts pushed them out of the pool meanwhile, so flush again"
