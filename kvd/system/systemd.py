"""Talks to systemd, as in sd_notify(3). Without systemd, all of this does nothing."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_FIRST_FD = 3
_FD_NAME = "pool"
_EXTEND = "EXTEND_TIMEOUT_USEC=120000000"
_EXTEND_SECONDS = 10.0


def send(*lines: str, fd: int | None = None, timeout: float = 5.0) -> None:
    """Notify systemd. With a `timeout` of 0 it neither waits nor reports a failure."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(timeout)
            sender.connect("\0" + address[1:] if address.startswith("@") else address)
            socket.send_fds(sender, ["\n".join(lines).encode()], [] if fd is None else [fd])
    except OSError as error:
        if timeout:
            log.warning("systemd was not told %s (%s); check NOTIFY_SOCKET", lines[0], error)


def progress(status: str) -> None:
    """Say what the start is doing, which also buys it more time."""
    send(f"STATUS={status}", _EXTEND)


@contextmanager
def starting() -> Iterator[None]:
    """Keep systemd from timing out a long step, such as a compile, for as long as it works."""
    done = threading.Event()

    def extend() -> None:
        worked = time.process_time()
        while not done.wait(_EXTEND_SECONDS):
            if time.process_time() - worked > _EXTEND_SECONDS / 100:
                send(_EXTEND)
            worked = time.process_time()

    threading.Thread(target=extend, name="starting", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def watchdog_seconds() -> float | None:
    period = os.environ.get("WATCHDOG_USEC", "")
    mine = os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
    return int(period) / 1e6 if period.isdecimal() and int(period) and mine else None


def has_fd_store() -> bool:
    # Only systemd 254 and later set FDSTORE, to the size of the store.
    return bool(os.environ.get("NOTIFY_SOCKET")) and os.environ.get("FDSTORE") != "0"


def stored_pool() -> int | None:
    """The descriptor that an earlier daemon left with systemd."""
    names = os.environ.get("LISTEN_FDNAMES", "").split(":")
    if os.environ.get("LISTEN_PID") != str(os.getpid()) or _FD_NAME not in names:
        return None
    fd = _FIRST_FD + names.index(_FD_NAME)
    os.set_inheritable(fd, False)
    return fd


def store_pool(fd: int) -> None:
    send("FDSTORE=1", f"FDNAME={_FD_NAME}", "FDPOLL=0", fd=fd)


def drop_pool() -> None:
    send("FDSTOREREMOVE=1", f"FDNAME={_FD_NAME}")
