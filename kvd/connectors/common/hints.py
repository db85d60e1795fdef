"""Follows the `cpu.retain` and `cpu.release` hints that routers send with requests."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from kvd.connectors.common.leases import LeaseCall
from kvd.protocol.retention import DEFAULT_TTL, MAX_ID, MAX_TTL

PROTOCOL, ACTION_MAJOR = "0.1", "1"
RETAIN, RELEASE = "cpu.retain", "cpu.release"
# Each is a call to the daemon, which other requests' lookups wait behind.
MAX_ACTIONS = 64


class Hints:
    """A release acts when its request arrives, and a retain when its request has ended.

    `counts` gets the `hints` that are followed, and the `ignored_hints`.
    """

    def __init__(self, send: Callable[[LeaseCall], None], counts: Counter[str]) -> None:
        self._send, self._counts = send, counts
        # By request: the id of its message, and the seconds for each lease id.
        self._pending: dict[Hashable, tuple[Any, dict[str, float]]] = {}

    def __contains__(self, request: Hashable) -> bool:
        """Whether the request's end is awaited."""
        return request in self._pending

    def arrive(self, request: Hashable, envelope: Any) -> None:
        message_id, retains = getattr(envelope, "message_id", None), dict[str, float]()
        for lease_id, ttl in self._actions(envelope):
            if ttl:
                retains[lease_id] = max(ttl, retains.get(lease_id, ttl))
                continue
            retains.pop(lease_id, None)
            # The samples of one request share a message, and must not undo each other's retains.
            for other_id, others in self._pending.values():
                if other_id != message_id:
                    others.pop(lease_id, None)
            self._send(LeaseCall("unretain", 0, lease_id=lease_id))
        if retains:
            self._pending[request] = message_id, retains

    def finish(self, request: Hashable, keys: list[bytes]) -> None:
        """Retains a request's chain, if it has asked for that and nothing has released it."""
        _, retains = self._pending.pop(request, (None, {}))
        for lease_id, ttl in retains.items():
            self._send(LeaseCall("retain", 0, keys, lease_id=lease_id, ttl=ttl))

    def _actions(self, envelope: Any) -> Iterator[tuple[str, float]]:
        """The lease id and the seconds of each sound action. A release has 0."""
        actions = getattr(envelope, "actions", None)
        if not isinstance(actions, list | tuple):
            actions = [None]
        followed, seen = 0, set[str]()
        if getattr(envelope, "protocol_version", None) == PROTOCOL:
            for action in filter(_is_known, actions):
                is_new = action.action_id not in seen
                seen.add(action.action_id)
                if is_new and followed < MAX_ACTIONS and (lease := _lease(action)):
                    followed += 1
                    yield lease
        self._counts.update(hints=followed, ignored_hints=len(actions) - followed)


def _is_known(action: Any) -> bool:
    version = getattr(action, "action_version", None)
    return (
        getattr(action, "action_type", None) in (RETAIN, RELEASE)
        and isinstance(version, str)
        and version.partition(".")[0] == ACTION_MAJOR
        and isinstance(getattr(action, "action_id", None), str)
        and isinstance(getattr(action, "payload", None), dict)
    )


def _lease(action: Any) -> tuple[str, float] | None:
    lease_id, ttl = action.payload.get("lease_id"), action.payload.get("ttl_s")
    if not (isinstance(lease_id, str) and 0 < len(lease_id) <= MAX_ID):
        return None
    if action.action_type == RELEASE:
        return lease_id, 0.0
    if ttl is None:
        return lease_id, DEFAULT_TTL
    if type(ttl) in (int, float) and 0 < ttl < math.inf:
        return lease_id, float(min(ttl, MAX_TTL))
    return None
