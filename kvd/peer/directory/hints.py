"""Writes and reads hints. Nothing that the server returns is believed unchecked."""

import secrets
from collections import deque
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kvd.peer.addresses import parse_address
from kvd.peer.directory.script import CHANGE, FOUND, NODE_BYTES
from kvd.peer.directory.server import MIGRATING, Call, Server

_NO_NAMES = np.zeros(0, np.uint64)
_MOST_HELD = 2048  # changes that wait for one partition; past that, it is filled anew
_MALFORMED = "the reply is malformed; keep other programs away from the keys kvd:*"


class Changes(NamedTuple):
    """Hints to add and to withdraw, in order."""

    names: np.ndarray
    records: np.ndarray  # CHANGE

    def at(self, places: np.ndarray) -> "Changes":
        return Changes(self.names[places], self.records[places])


class Hints(NamedTuple):
    """Who holds what: `addresses[holders[i]]` has part `parts[i]` of `names[places[i]]`."""

    places: np.ndarray
    holders: np.ndarray
    parts: np.ndarray
    addresses: list[str]

    def only(self, mask: np.ndarray) -> "Hints":
        return Hints(self.places[mask], self.holders[mask], self.parts[mask], self.addresses)


def changes_of(names: np.ndarray, parts: np.ndarray | int, rows: np.ndarray, add: bool) -> Changes:
    records = np.empty(len(names), CHANGE)
    records["mark"], records["part"], records["row"], records["add"] = names, parts, rows, add
    return Changes(names, records)


def joined(changes: list[Changes]) -> Changes:
    return Changes(
        np.concatenate([_NO_NAMES, *(some.names for some in changes)]),
        np.concatenate([np.zeros(0, CHANGE), *(some.records for some in changes)]),
    )


class Member:
    """This process as the rosters list it. Its hints count until `lease` seconds after a call."""

    def __init__(self, address: str, lease: int, ttl: int) -> None:
        # The hints of an earlier process at this address do not pass for this one's.
        self._node = secrets.token_bytes(NODE_BYTES)
        self._terms = (self._node, address, lease, ttl)
        self._calls = 0
        self._answered: dict[int, int] = {}  # for each partition, the last call that it answered
        self._since: dict[int, int] = {}
        self._held: list[Changes] = []  # for partitions that migrate; each call sends them again
        self._overflowed: set[int] = set()
        # The partitions that have lost hints of this node. They wait here for the caller, who may
        # have given up on the call that found them.
        self.lost: deque[int] = deque()

    async def publish(self, server: Server, changes: Changes, everywhere: bool) -> None:
        """Send changes. It does no harm to send them again.

        `everywhere` also calls the partitions that have no changes, to stay on their rosters.
        """
        self._calls += 1
        calls: list[Call] = []
        changes = joined([*self._held, changes])
        dealt = server.deal(changes.names)
        for partition, places in enumerate(dealt):
            if everywhere or len(places):
                counters = (self._calls, self._answered.get(partition, 0))
                arguments = ("publish", changes.records[places].tobytes(), *self._terms, *counters)
                calls.append((partition, changes.names[places], arguments))
        replies = await server.run(calls)
        if not all(since is MIGRATING or isinstance(since, int) for since in replies):
            raise ValueError(_MALFORMED)
        # A partition that is new after the first call means that a cluster has replaced a server.
        first = not self._since
        self._held = []
        for (partition, _, _), since in zip(calls, replies, strict=True):
            if since is MIGRATING:
                self._held.append(changes.at(dealt[partition][-_MOST_HELD:]))
                if len(dealt[partition]) > _MOST_HELD:
                    self._overflowed.add(partition)
                continue
            if partition in self._overflowed or (not first and since != self._since.get(partition)):
                self._overflowed.discard(partition)
                self.lost.append(partition)
            self._since[partition], self._answered[partition] = since, self._calls

    async def leave(self, server: Server) -> None:
        await server.run([(i, _NO_NAMES, ("leave", self._node)) for i in range(server.partitions)])


async def ping(server: Server) -> None:
    await server.run([(i, _NO_NAMES, ("locate", b"")) for i in range(server.partitions)])


async def living_nodes(server: Server, now: int) -> set[str]:
    """The addresses that readers may be sent to at the server's time `now`."""
    entries = (await server.roster()).values()
    return {_address(e[16:80]) for e in entries if int.from_bytes(e[:4], "little") >= now} - {""}


async def read_hints(server: Server, names: np.ndarray, own_address: str) -> Hints:
    """What other living nodes hold of fewer than 65,536 blocks, in one round trip."""
    dealt = [(i, places) for i, places in enumerate(server.deal(names)) if len(places)]
    marks = names.astype("<u4")
    replies = await server.run(
        [(i, names[places], ("locate", marks[places].tobytes())) for i, places in dealt]
    )
    numbers: dict[str, int] = {}
    tables = [np.zeros((3, 0), np.int64)]
    for (_, places), reply in zip(dealt, replies, strict=True):
        if reply is MIGRATING:
            continue
        found, addresses = _checked(reply, len(places))
        renumbered = [
            numbers.setdefault(address, len(numbers)) if address not in ("", own_address) else -1
            for address in addresses
        ]
        holders = np.array(renumbered, np.int64)[found["holder"]]
        tables.append(np.array([places[found["key"]], holders, found["part"]]))
    table = np.concatenate(tables, axis=1)
    places, holders, parts = table[:, table[1] >= 0]
    # One address may be on the roster twice: for its disk, or from before a restart.
    _, once = np.unique(holders << 32 | places << 16 | parts, return_index=True)
    return Hints(places[once], holders[once], parts[once], list(numbers))


def _checked(reply: Any, keys: int) -> tuple[np.ndarray, list[str]]:
    shaped = isinstance(reply, list) and reply and all(isinstance(item, bytes) for item in reply)
    if not shaped or len(reply[0]) % FOUND.itemsize:
        raise ValueError(_MALFORMED)
    found = np.frombuffer(reply[0], FOUND)
    if len(found) and (found["key"].max() >= keys or found["holder"].max() >= len(reply) - 1):
        raise ValueError(_MALFORMED)
    return found, [_address(text[:64]) for text in reply[1:]]


@lru_cache(4096)
def _address(text: bytes) -> str:
    """A roster's address, or "" unless it is IP:PORT: a bad one must not hide the other nodes."""
    try:
        return str(parse_address(text.decode()))
    except ValueError:
        return ""
