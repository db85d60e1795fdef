"""Run the daemon."""

import argparse
import logging
import os
import signal

from kvd.errors import Error, InvalidRequest
from kvd.system import systemd
from kvd.system.process import exit_now, exit_soon
from kvd.system.units import plain

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from kvd.daemon.config import loading

    parser.epilog = (
        "Flags come before KVD_* variables, and those before the file. Lists have commas."
    )
    loading.add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    status = 1
    try:
        status = _serve(arguments)
    finally:
        exit_soon(status)
    return status


def _serve(arguments: argparse.Namespace) -> int:
    import asyncio

    from kvd.daemon.config import loading
    from kvd.daemon.observe import logs

    # Until it serves there is nothing to drain. As a container's PID 1, it needs a handler to end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: exit_now(0))
    hangup = asyncio.Event()  # one during the start is answered after it
    signal.signal(signal.SIGHUP, lambda *_: hangup.set())
    logs.start()
    try:
        settings = loading.load(arguments)
        logs.set_level(settings.log_level)
        log.info("starting")
        systemd.progress("loading")

        import uvloop

        from kvd.daemon.server import serve

        uvloop.run(serve(settings, lambda: loading.load(arguments), hangup))
    except (Error, OSError) as error:
        log.error("%s", error)
        systemd.send(f"STATUS={plain(str(error), 1000)}")
        # Starting again does not cure a bad setting, and the unit tells so by the status.
        return os.EX_CONFIG if isinstance(error, InvalidRequest) else 1
    return 0
