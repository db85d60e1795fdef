"""What a worker imports. It needs no numba, nixl or uvloop, and torch only for tensors."""

from kvd.client.cache import Cache
from kvd.client.client import Client, connect
from kvd.client.lease import Lease
from kvd.client.shared import shared_empty

__all__ = ["Cache", "Client", "Lease", "connect", "shared_empty"]
