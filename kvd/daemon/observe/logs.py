"""The daemon's log: one line for each event, whatever is in it."""

import logging
import os
import sys
import threading
import time
from contextlib import suppress

from kvd.system.units import plain

_MAX_CHARACTERS = 8000  # the journal splits a line at 48 KiB
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}


class OneLine(logging.Formatter):
    def __init__(self, journal: bool) -> None:
        super().__init__()
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        text = plain(super().format(record), _MAX_CHARACTERS)
        if self._journal:
            return f"<{_PRIORITIES.get(record.levelno, 2)}>{text}"
        when = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        return f"{when}.{int(record.msecs):03}Z {record.levelname.lower()}: {text}"


def start() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(OneLine(_in_journal()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    threading.excepthook = lambda failure: logging.error(
        "a thread failed", exc_info=failure.exc_value
    )
    # gRPC logs a traceback whenever a peer hangs up on a call that is just ending.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: "ExecuteBatchError" not in record.getMessage()
    )


def set_level(level: str) -> None:
    """Set kvd's level alone: the libraries' debug lines would drown it, and may show requests."""
    logging.getLogger("kvd").setLevel(level.upper())


def _in_journal() -> bool:
    with suppress(AttributeError, OSError):
        stream = os.fstat(sys.stderr.fileno())
        return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    return False
