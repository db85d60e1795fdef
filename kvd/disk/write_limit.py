"""How much a drive may be written."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_DAY = 86400
_RESERVE = 1 / 4  # of the limit, for blocks that have been used again
_KEPT = 7 / 8  # of a tenant's part of the limit: others may borrow the rest


class Budget:
    """A bucket that holds a day's `limit` of bytes, starts full, and fills evenly. None: no limit.

    `size` is the drive's. If the limit allows for it, the first fill needs no reserve.
    Each tenant has its `parts()` of the bucket and of the refill. Refill that it does not need goes
    to the others.
    """

    def __init__(
        self, limit: int | None, size: int, parts: Callable[[], Mapping[str, float]] = dict
    ) -> None:
        self._limit, self._size, self._parts = limit, size, parts
        self._spent_by: dict[str, float] = {}
        self._spent = 0.0  # what the bucket lacked at `_when`
        self._when = time.time()
        self._total = self._saved_total = 0.0

    def left(self, used_again: bool = True, tenant: str | None = None) -> float:
        """The bytes that may be written now: by a tenant, or by all."""
        if self._limit is None:
            return math.inf
        now = time.time()
        refill = max(now - self._when, 0) * self._limit / _DAY
        self._spent, self._when = max(self._spent - refill, 0), now
        parts = self._parts()
        self._spent_by = {
            name: max(self._spent_by.get(name, 0) - refill * part, 0)
            for name, part in parts.items()
        }
        first_fill = self._total < self._size <= self._limit
        reserve = 0 if used_again or first_fill else self._limit * _RESERVE
        if tenant is not None:
            reserve *= parts.get(tenant, 1)
            for name in parts.keys() - {tenant}:
                reserve += max(self._limit * parts[name] * _KEPT - self._spent_by[name], 0)
        return max(self._limit - self._spent - reserve, 0)

    def spend(self, size: int, tenant: str | None = None) -> None:
        self._total += size
        if self._limit is not None:
            self.left()
            self._spent += size
            if tenant in self._spent_by:
                most = self._limit * self._parts()[tenant]
                self._spent_by[tenant] = min(self._spent_by[tenant] + size, most)

    def is_unsaved(self, share: float) -> bool:
        """Whether more than this share of the limit has been spent since `save`."""
        return self._limit is not None and self._total - self._saved_total > self._limit * share

    def save(self) -> list[Any]:
        self._saved_total = self._total
        by_tenant = [{t: int(s) for t, s in self._spent_by.items()}] * (len(self._spent_by) > 1)
        return [self._spent, self._when, self._total, *by_tenant]

    def restore(self, saved: Sequence[Any]) -> None:
        """Go on from what `save` gave, unless this process knows better."""
        if not self._total:
            spent, self._when, self._total, *by_tenant = saved
            self._spent_by = dict(*by_tenant)
            self._spent, self._saved_total = min(spent, self._limit or 0), self._total
