"""Ports for servers that will bind them later, while other benchmarks and tests do the same."""

import random
import socket
from collections import deque
from contextlib import suppress

# Below Linux's ephemeral ports, which any connection might take, and torch's usual 29500.
_STRETCHES = [range(first, first + 50) for first in range(10_000, 29_000, 50)]

_claims: list[socket.socket] = []
_unused: deque[int] = deque()


def free_port() -> int:
    """A port that nothing has bound, and that no process gets from here while this one lives."""
    while True:
        try:
            port = _unused.popleft()
            with socket.socket() as probe, suppress(OSError):
                probe.bind(("127.0.0.1", port))
                return port
        except IndexError:
            _unused.extend(_claim())


def free_address() -> str:
    return f"127.0.0.1:{free_port()}"


def _claim() -> range:
    """An abstract socket's name is the claim: like a port, it is one network namespace's."""
    claim = socket.socket(socket.AF_UNIX)
    for stretch in random.SystemRandom().sample(_STRETCHES, len(_STRETCHES)):
        with suppress(OSError):
            claim.bind(f"\0kvd-ports-{stretch.start}")
            _claims.append(claim)
            return stretch
    claim.close()
    raise OSError("other benchmarks have claimed every port; let them end")
