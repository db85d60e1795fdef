"""Whether a reader can read a source's memory: one host, one PID namespace, and Linux's consent."""

import os
import secrets
from contextlib import suppress
from functools import cache

import numpy as np

from kvd.peer.addresses import Host, own_addresses
from kvd.peer.direct.runs import TOKEN_BYTES, read_process
from kvd.v1 import peer_pb2 as pb

_MARK = np.frombuffer(secrets.token_bytes(TOKEN_BYTES), np.uint8)


@cache
def own_process() -> pb.Offer.Process:
    return pb.Offer.Process(
        pid_namespace=os.stat("/proc/self/ns/pid").st_ino,
        pid=os.getpid(),
        mark_address=_MARK.ctypes.data,
        mark=_MARK.tobytes(),
    )


def can_read(process: pb.Offer.Process, host: Host) -> bool:
    """Whether the source at `host` is this process, and lets this one read it."""
    own = own_process()
    if process.pid_namespace != own.pid_namespace or process.pid in (0, own.pid):
        return False
    # Another host must not be able to name a process here.
    if not (host.is_loopback or host in (address for _, address in own_addresses())):
        return False
    found = np.zeros(TOKEN_BYTES, np.uint8)
    with suppress(OSError):
        theirs, ours = ([[at, TOKEN_BYTES]] for at in (process.mark_address, found.ctypes.data))
        read_process(process.pid, np.array(theirs), np.array(ours))
        return found.tobytes() == process.mark
    return False
