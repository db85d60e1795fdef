"""Wait until every whole block in the pool is on disk."""

import argparse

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
            f"kvd {plain(status.version)} has no disk, so nothing was written; start a daemon of "
            "this release with disk_path and disk_size"
        )
    left = call(arguments.socket, "Flush", extra_seconds=timeout, timeout=timeout).unwritten_blocks
    if left:
        drives = call(arguments.socket, "Status").drives
        causes = [plain(f"{drive.path}: {drive.problem}") for drive in drives if drive.problem]
        cure = "; ".join(causes) or "raise --timeout, or check disk_size and disk_write_limit"
        raise Unavailable(f"{left} block{'s' * (left != 1)} left unwritten; {cure}")
    print("every whole block in the pool is on disk")
    return 0
