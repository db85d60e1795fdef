"""Keeps the send buffers of near connections small enough for the processor's cache.

Linux grows a send buffer to megabytes, and the kernel's copies then go through main memory. A
buffer need only cover the round trip. UCX can set only one size for all peers, which would
throttle the far ones.
"""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from kvd.peer.nixl.sockets import for_each_socket

# Linux doubles the size, so it covers 10 GB/s. On loopback it moved 1.2 to 1.4 times as much.
_SIZE = 512 << 10
_NEAR_MICROSECONDS = 100
_LEAST_ROUND_TRIP = struct.Struct("148xI")  # tcpi_min_rtt in struct tcp_info


def shrink_near_buffers() -> None:
    """Shrink those of all near TCP connections. The few that are not UCX's carry little."""
    if _may_shrink():
        for_each_socket(_shrink_if_near)


def shrink_if_near(connection: socket.socket) -> None:
    if _may_shrink():
        _shrink_if_near(connection)


def _may_shrink() -> bool:
    with suppress(OSError):
        # A lower limit would make the buffer smaller still.
        limit = int(Path("/proc/sys/net/core/wmem_max").read_text())
        return limit >= _SIZE and "UCX_TCP_SNDBUF" not in os.environ
    return False


def _shrink_if_near(connection: socket.socket) -> None:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
    with suppress(struct.error):  # an old kernel does not tell
        if 0 < _LEAST_ROUND_TRIP.unpack(info)[0] < _NEAR_MICROSECONDS:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SIZE)
