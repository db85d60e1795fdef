"""A worker's connection to its node's daemon."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from kvd.client.arguments import (
    Shards,
    blocks_message,
    checked,
    key_list,
    model_message,
    ticket_list,
)
from kvd.client.cache import Cache, failed
from kvd.client.lease import Lease
from kvd.client.watch import TIERS, Watch
from kvd.errors import Error, InvalidRequest
from kvd.geometry.model import Model
from kvd.geometry.shard import Shard
from kvd.protocol import retention
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_WHOLE = Shard()


class Client:
    """A connection to the node's daemon.

    It is thread-safe. It outlives restarts of the daemon, and so do its caches.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._caches: set[Cache] = set()
        self._lock = threading.Lock()

    def attach(
        self,
        model: Model,
        tensors: Any,
        *,
        layout: str,
        shard: Shard = _WHOLE,
        group: str | None = None,
        cuda_vmm: bool = False,
    ) -> Cache:
        """Give the daemon a worker's pages of one cache group.

        `tensors` is one tensor or (K, V) pair per layer, or a single one if `layout` has L.
        `cuda_vmm` lets the daemon map VMM allocations: close the cache before you remap them.
        """
        # These load torch, which a process that only looks up, leases and pulls does without.
        from kvd.client.paths.choice import open_path
        from kvd.client.tensors import Pages

        self._connection.check_usable()
        model, shard = checked(model, Model, "model"), checked(shard, Shard, "shard")
        pages = Pages(model, group, shard, layout, tensors)
        cache = Cache(pages, open_path(self._connection, pages, cuda_vmm), self._forget)
        with self._lock:
            self._caches.add(cache)
        return cache

    def lookup(self, model: Model, keys: Sequence[bytes], *, shard: Shards = None) -> int:
        """The number of leading blocks from which the model can resume."""
        return self._connection.call("Lookup", blocks_message(model, keys, shard)).count

    def lease(
        self,
        model: Model,
        keys: Sequence[bytes],
        *,
        shard: Shards = None,
        ttl: float = 30.0,
        pending: bool = False,
    ) -> Lease:
        """Keep the blocks that `lookup` counts; with `pending`, those yet to be put as well."""
        if not isinstance(ttl, int | float):
            raise InvalidRequest(f"ttl is {ttl!r}; give seconds above 0")
        blocks = blocks_message(model, keys, shard)
        request = pb.LeaseRequest(blocks=blocks, ttl=ttl, pending=bool(pending))
        return Lease(self._connection, self._connection.call("Lease", request))

    def pull(
        self,
        model: Model,
        keys: Sequence[bytes],
        ticket: str | Sequence[str] | None = None,
        *,
        shard: Shards = None,
    ) -> "Future[Lease]":
        """Fetch blocks into this node's pool, and lease them here.

        Without a ticket, it takes what the pool, the disk and the directory's nodes have.
        """
        try:
            tickets = [] if ticket is None else ticket_list(ticket)
            request = pb.PullRequest(blocks=blocks_message(model, keys, shard), tickets=tickets)
            connection = self._connection
            return connection.call_later("Pull", request, lambda reply: Lease(connection, reply))
        except Error as error:
            return failed(error)

    def release(self, ticket: str | Sequence[str]) -> None:
        """End the lease behind a ticket, on whichever node it is."""
        failures = []
        for one in ticket_list(ticket):
            try:
                self._connection.call("Release", pb.ReleaseRequest(ticket=one))
            except Error as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def remove(self, model: Model, keys: Sequence[bytes]) -> int:
        """Drop these keys' blocks from this node, even leased ones. Returns how many there were.

        This node then takes them from no other, until the model is cleared across the cluster.
        """
        blocks = blocks_message(model, keys, None)
        request = pb.RemoveRequest(model=blocks.model, keys=blocks.keys)
        return self._connection.call("Remove", request).blocks

    def watch(self, model: Model, *, cursor: bytes | None = None, snapshot: bool = True) -> Watch:
        """Follow the model's blocks as they become whole in a tier, and as they leave it.

        It goes on after the event that had `cursor`. Without one, and after a "lost" event, it
        starts anew: it tells all that is there, unless `snapshot` is false, and then "synced".
        """
        request = pb.WatchRequest(
            model=model_message(model),
            cursor=b"" if cursor is None else checked(cursor, bytes, "cursor"),
            skip_snapshot=not snapshot,
        )
        # A stream has no deadline, and would tell of a missing or old daemon only when it is read.
        self.locate(model, [])
        return Watch(self._connection, request)

    def locate(self, model: Model, keys: Sequence[bytes]) -> dict[str, dict[str, list[bool]]]:
        """Whether each key's block is whole, by tier and group. It does not count as a use.

        The tiers are "pool" and, if the daemon has one, "disk". A watch that has said "synced"
        tells every later change to the answer.
        """
        request = pb.LocateRequest(model=model_message(model), keys=key_list(keys))
        tiers: dict[str, dict[str, list[bool]]] = {}
        for place in self._connection.call("Locate", request).places:
            if tier := TIERS.get(place.tier):
                tiers.setdefault(tier, {})[place.group] = list(map(bool, place.held))
        return tiers

    def retain(self, model: Model, keys: Sequence[bytes], id: str, *, ttl: float = 300.0) -> int:
        """Let a chain's blocks outlast others for `ttl` seconds, also those yet to be put.

        It is best effort, and returns how many leading keys fit in the share for retention.
        Another call with the same model and `id` adds its keys, and never shortens the time.
        """
        request = pb.RetainRequest(
            model=model_message(model),
            keys=key_list(keys),
            id=retention.checked_id(id),
            ttl=retention.checked_ttl(ttl),
        )
        return self._connection.call("Retain", request).count

    def unretain(self, model: Model, id: str) -> None:
        """End a retention. It is no error if there is none."""
        request = pb.UnretainRequest(model=model_message(model), id=retention.checked_id(id))
        self._connection.call("Unretain", request)

    def close(self) -> None:
        """Drain and detach every cache, then disconnect."""
        with self._lock:
            caches = list(self._caches)
        for cache in caches:
            cache.close()
        self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _forget(self, cache: Cache) -> None:
        with self._lock:
            self._caches.discard(cache)


def connect(socket: "str | os.PathLike[str] | None" = None, *, timeout: float = 5.0) -> Client:
    """Connect to the daemon at `socket`, else at KVD_SOCKET, else where it listens by default."""
    connection = Connection(socket, timeout)
    try:
        connection.open_fd_socket().close()
    except Error:
        connection.close()
        raise
    return Client(connection)
