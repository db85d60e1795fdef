"""Ends the process when it must not go on for another moment."""

import os
from typing import NoReturn


def exit_now(status: int) -> NoReturn:
    """End every thread at once, from any of them, and run no `finally` and no exit handler.

    `sys.exit` would end only its own thread, and close on its way out the sockets whose close
    tells a worker that no copy touches its pages.
    """
    os._exit(status)
