"""How much a drive may be written."""

import math
import time
from collections.abc import Sequence

_DAY = 86400
_RESERVE = 1 / 4  # of the limit, for blocks that have been used again


class Budget:
    """A bucket that holds a day's `limit` of bytes, starts full, and fills evenly. None: no limit.

    `size` is the drive's. If the limit allows for it, the first fill needs no reserve.
    """

    def __init__(self, limit: int | None, size: int) -> None:
        self._limit, self._size = limit, size
        self._spent = 0.0  # what the bucket lacked at `_when`
        self._when = time.time()
        self._total = self._saved_total = 0.0

    def left(self, used_again: bool = True) -> float:
        """The bytes that may be written now."""
        if self._limit is None:
            return math.inf
        now = time.time()
        refill = max(now - self._when, 0) * self._limit / _DAY
        self._spent, self._when = max(self._spent - refill, 0), now
        first_fill = self._total < self._size <= self._limit
        reserve = 0 if used_again or first_fill else self._limit * _RESERVE
        return max(self._limit - self._spent - reserve, 0)

    def spend(self, size: int) -> None:
        self._total += size
        if self._limit is not None:
            self.left()
            self._spent += size

    def is_unsaved(self, share: float) -> bool:
        """Whether more than this share of the limit has been spent since `save`."""
        return self._limit is not None and self._total - self._saved_total > self._limit * share

    def save(self) -> list[float]:
        self._saved_total = self._total
        return [self._spent, self._when, self._total]

    def restore(self, saved: Sequence[float]) -> None:
        """Go on from what `save` gave, unless this process knows better."""
        if not self._total:
            spent, self._when, self._total = saved
            self._spent, self._saved_total = min(spent, self._limit or 0), self._total
