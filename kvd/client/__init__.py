"""What a worker imports. It needs no numba, nixl or uvloop, and torch only for tensors."""

from kvd.client.cache import Cache
from kvd.client.client import Client, connect
from kvd.client.lease import Lease
from kvd.client.shared import shared_empty
from kvd.client.watch import Event, Watch

__all__ = ["Cache", "Client", "Event", "Lease", "Watch", "connect", "shared_empty"]
