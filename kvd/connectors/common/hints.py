"""Follows the `cpu.retain` and `cpu.release` hints that routers send with requests."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from kvd.connectors.common.leases import LeaseCall
from kvd.connectors.common.logs import log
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
        self._logged: set[str] = set()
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
            self._ignore("kv_hints must be a KvHintsEnvelope with a list of actions")
            return
        if getattr(envelope, "protocol_version", None) != PROTOCOL:
            self._ignore(f"protocol_version must be '{PROTOCOL}'", len(actions))
            return
        followed, seen = 0, set[str]()
        for action in actions:
            try:
                _check_known(action)
                if action.action_id in seen:
                    raise _Ignored("each action of a message needs its own action_id")
                seen.add(action.action_id)
                if followed == MAX_ACTIONS:
                    raise _Ignored(f"a request may have at most {MAX_ACTIONS} actions")
                lease = _lease(action)
            except _Ignored as cause:
                self._ignore(str(cause))
            else:
                followed += 1
                yield lease
        self._counts["hints"] += followed

    def _ignore(self, cause: str, count: int = 1) -> None:
        self._counts["ignored_hints"] += count
        if cause not in self._logged:
            self._logged.add(cause)
            log.warning("kvd: a hint is ignored: %s. More like it are only counted.", cause)


class _Ignored(Exception):
    """Why an action is not followed. It quotes nothing of the request, so the causes are few."""


def _check_known(action: Any) -> None:
    if getattr(action, "action_type", None) not in (RETAIN, RELEASE):
        raise _Ignored(f"kvd follows only the action_type '{RETAIN}' or '{RELEASE}'")
    version = getattr(action, "action_version", None)
    if not (isinstance(version, str) and version.partition(".")[0] == ACTION_MAJOR):
        raise _Ignored(f"action_version must be a string such as '{ACTION_MAJOR}.0'")
    if not isinstance(getattr(action, "action_id", None), str):
        raise _Ignored("action_id must be a string")
    if not isinstance(getattr(action, "payload", None), dict):
        raise _Ignored("payload must be a dict")


def _lease(action: Any) -> tuple[str, float]:
    lease_id, ttl = action.payload.get("lease_id"), action.payload.get("ttl_s")
    if not (isinstance(lease_id, str) and 0 < len(lease_id) <= MAX_ID):
        raise _Ignored(f"the payload needs a lease_id, a string of 1 to {MAX_ID} characters")
    if action.action_type == RELEASE:
        return lease_id, 0.0
    if ttl is None:
        return lease_id, DEFAULT_TTL
    if type(ttl) in (int, float) and 0 < ttl < math.inf:
        return lease_id, float(min(ttl, MAX_TTL))
    raise _Ignored("ttl_s must be a number of seconds above 0")
