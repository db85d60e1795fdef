"""Ends the process when it must not go on for another moment."""

import os
import signal
import threading
from typing import NoReturn

_TEARDOWN_SECONDS = 5.0


def exit_now(status: int) -> NoReturn:
    """End every thread at once, from any of them, and run no `finally` and no exit handler.

    `sys.exit` would end only its own thread, and close on its way out the sockets whose close
    tells a worker that no copy touches its pages.
    """
    os._exit(status)


def exit_soon(status: int) -> None:
    """Keep the exit's status through a second signal, and through a thread that hangs in NIXL."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    deadline = threading.Timer(_TEARDOWN_SECONDS, exit_now, [status])
    deadline.daemon = True
    deadline.start()
