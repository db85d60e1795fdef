"""kvd: a per-node KV-cache daemon for LLM inference. This is its client interface."""

import importlib
from typing import TYPE_CHECKING, Any

from kvd.errors import Error, InvalidRequest, Miss, PoolFull, PullFailed, Unavailable
from kvd.geometry.model import Group, Model
from kvd.geometry.shard import Shard

if TYPE_CHECKING:
    from kvd.client import Cache, Client, Event, Lease, Watch, connect, shared_empty

__all__ = [
    "Cache",
    "Client",
    "Error",
    "Event",
    "Group",
    "InvalidRequest",
    "Lease",
    "Miss",
    "Model",
    "PoolFull",
    "PullFailed",
    "Shard",
    "Unavailable",
    "Watch",
    "connect",
    "shared_empty",
]


def __getattr__(name: str) -> Any:
    # Every module of kvd imports this one, and the daemon loads nothing of the client.
    if name in __all__:
        return getattr(importlib.import_module("kvd.client"), name)
    raise AttributeError(f"module 'kvd' has no attribute {name!r}")
