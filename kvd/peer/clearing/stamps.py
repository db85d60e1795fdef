"""A clear of the cluster is a scope and a stamp, which is higher than all that came before it."""

import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from pydantic import TypeAdapter

MAX_STAMP = 1 << 53  # Lua's numbers are exact below this
MAX_WAIT = 600.0  # seconds for which a caller may wait, and a node tells of what it did
_KEPT = 256  # scopes for each tenant, so that none can push out another's


class Scope(NamedTuple):
    """What a clear drops. None stands for all."""

    tenant: str | None
    model: str | None

    def text(self) -> str:
        return json.dumps(self)

    def __str__(self) -> str:
        models = "all models" if self.model is None else repr(self.model)
        if self.tenant is None:
            return models
        return f"{models} of " + (f"tenant {self.tenant!r}" if self.tenant else "the operator")


Stamps = dict[Scope, int]
# Clears this node. Returns how many blocks the pool had, and the disk.
Drop = Callable[[Scope], Awaitable[tuple[int, int]]]

_SCOPE = TypeAdapter(Scope)


def scope_from(text: str | bytes) -> Scope:
    """Raises ValueError for what `Scope.text` did not write."""
    return _SCOPE.validate_json(text)


def now() -> int:
    """The least stamp of a clear that begins now: the time in microseconds."""
    return time.time_ns() // 1000


def covering(stamps: Stamps, tenant: str, model: str) -> int:
    """The stamp of the last clear that dropped this model's blocks, or 0."""
    return max(stamps.get(Scope(t, m), 0) for t in (tenant, None) for m in (model, None))


def latest(*several: Stamps) -> Stamps:
    """Each scope's highest stamp, newest first, without a tenant's oldest if it has too many."""
    found: Stamps = {}
    counts: Counter[str | None] = Counter()
    for scope, stamp in sorted((i for s in several for i in s.items()), key=lambda i: -i[1]):
        if scope not in found and counts[scope.tenant] < _KEPT:
            found[scope] = stamp
            counts[scope.tenant] += 1
    return found


def common(first: Stamps, *others: Stamps) -> Stamps:
    """The clears that all of these have had."""
    return {s: min([stamp, *(o.get(s, 0) for o in others)]) for s, stamp in first.items()}
