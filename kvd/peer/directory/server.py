"""A connection to a server or a cluster, which runs the script in many partitions at once."""

import hashlib
import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import (
    AskError,
    ClusterDownError,
    ClusterError,
    MovedError,
    NoScriptError,
    ResponseError,
    TryAgainError,
)

from kvd.errors import InvalidRequest
from kvd.peer.directory.script import BUCKET_BITS, PREFIX, SCRIPT
from kvd.peer.directory.settings import NO_SENTINEL

# A batch takes one command for each, and a cluster has no use for more primaries than this.
_CLUSTER_PARTITIONS = 64
_SHA = hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest()

MIGRATING = object()  # the reply of a partition whose slot is on its way to another server

Call = tuple[int, np.ndarray, Sequence[Any]]  # a partition, names in it, and the script's arguments


class Server:
    """A connection to one server, or to a cluster."""

    def __init__(self, client: Any, partitions: int) -> None:
        self._client = client
        self.partitions = partitions
        self._prefixes = _prefixes(partitions)

    @classmethod
    async def connect(cls, endpoint: dict[str, Any]) -> "Server":
        """Connect to a server, or to the cluster that it is part of. Callers limit the time."""
        options = {**endpoint, "protocol": 2, "retry": Retry(NoBackoff(), 0)}
        client: Any = Redis(**options)
        try:
            state = await client.execute_command("CLUSTER INFO")
        except ResponseError:
            if await _is_sentinel(client):
                raise InvalidRequest(f"it is a Sentinel, and {NO_SENTINEL}") from None
            return cls(client, 1)
        finally:
            await client.aclose()  # it connects again when it is used
        # Learning a cluster's slots is costly, so it is not tried while that is of no use.
        if state["cluster_state"] != "ok":
            raise ClusterDownError("the cluster's state is not ok")
        server = cls(RedisCluster(**options), _CLUSTER_PARTITIONS)
        try:
            await server._client.initialize()
        except BaseException:
            await server.close()
            raise
        return server

    def members(self) -> list[dict[str, Any]]:
        """The host and port of each server of a cluster."""
        nodes = self._client.get_nodes() if self.partitions > 1 else []
        return [{"host": node.host, "port": node.port} for node in nodes]

    async def close(self) -> None:
        await self._client.aclose()

    def deal(self, names: np.ndarray) -> list[np.ndarray]:
        """For each partition, the places of its names, in order."""
        homes = partitions_of(names, self.partitions)
        ends = np.cumsum(np.bincount(homes, minlength=self.partitions))
        return np.split(np.argsort(homes, kind="stable"), ends[:-1])

    async def run(self, calls: Sequence[Call]) -> list[Any]:
        """The script's replies, in one round trip; in two where a server does not know it yet.

        A slot that migrates takes no call whose keys are not all on one side, and a bucket that
        does not exist is on neither. Its reply is MIGRATING, and the script has not run.
        """
        commands = []
        for partition, names, arguments in calls:
            prefix = self._prefixes[partition]
            buckets = (names >> np.uint64(64 - BUCKET_BITS)).tolist()
            keys = [prefix + b"nodes", *[b"%b%x" % (prefix, bucket) for bucket in buckets]]
            commands.append((len(keys), *keys, *arguments))
        # redis-py would try a migrating slot again and again, while the other replies wait.
        options = {"allow_redirections": False} if self.partitions > 1 else {}
        replies = await self._send("EVALSHA", _SHA, commands, **options)
        astray = (NoScriptError, MovedError)
        if repeats := [i for i, reply in enumerate(replies) if isinstance(reply, astray)]:
            again = await self._send("EVAL", SCRIPT, [commands[i] for i in repeats])
            for i, reply in zip(repeats, again, strict=True):
                replies[i] = reply
        for i, reply in enumerate(replies):
            # A bare ClusterError is redis-py's, when it has followed a slot in vain.
            if type(reply) in (AskError, TryAgainError, ClusterError):
                replies[i] = MIGRATING
            elif isinstance(reply, Exception):
                raise reply
        return replies

    async def evaluate(self, script: str, keys: Sequence[bytes], arguments: Sequence[Any]) -> Any:
        """Run another script, on keys in one slot."""
        return await self._client.eval(script, len(keys), *keys, *arguments)

    async def roster(self) -> dict[bytes, bytes]:
        """The first partition's roster. Every node with a peer port is on each."""
        return await self._client.hgetall(self._prefixes[0] + b"nodes")

    async def _send(
        self, verb: str, script: str | bytes, commands: Sequence[Any], **options: bool
    ) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(verb, script, *command)
        return await pipeline.execute(raise_on_error=False, **options)


async def _is_sentinel(client: Any) -> bool:
    with suppress(ResponseError):  # the user may lack INFO
        about = await client.info("server")
        return "sentinel" in (about.get("redis_mode"), about.get("server_mode"))
    return False


def partitions_of(names: np.ndarray, partitions: int) -> np.ndarray:
    return (names >> np.uint64(64 - BUCKET_BITS)).astype(np.int64) % partitions


@cache
def _prefixes(partitions: int) -> list[bytes]:
    """Hash tags whose slots are evenly spaced, so that primaries share the partitions evenly."""
    step = REDIS_CLUSTER_HASH_SLOTS // partitions
    tags: dict[int, bytes] = {}
    numbers = itertools.count()
    while len(tags) < partitions:
        tag = b"%x" % next(numbers)
        partition, offset = divmod(key_slot(tag), step)
        if abs(offset - step // 2) <= step // 16:
            tags.setdefault(partition, tag)
    return [b"%b{%b}" % (PREFIX, tags[partition]) for partition in range(partitions)]
