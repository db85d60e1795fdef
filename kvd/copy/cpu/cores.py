"""Keeps copy threads off each other's cores, and out of the way of short work.

Linux can leave a thread that wakes behind a running one until a later tick, some 4 ms away, even
while another core is idle.
"""

import ctypes
import os
import time
from contextlib import suppress

from kvd.geometry.plan import Plan
from kvd.system.turns import SHORT_GET_BYTES

_LARGE_PUT = 64 << 20  # a smaller one ends too soon to be in anybody's way
_OFFER_BYTES = 512 << 10
# For a while after a short get, offers come more often: each such get has four threads to wake.
_ALERT_SECONDS, _ALERT_OFFER_BYTES = 0.1, 192 << 10
# Offers pause once other threads have had the cores so much longer than the puts. One long turn
# is not enough for that.
_MOST_OWED_SECONDS, _LONGEST_TURN_SECONDS = 0.006, 0.004
_NO_OFFERS_SECONDS = 0.1

_current_core = ctypes.PyDLL(None).sched_getcpu


class Cores:
    """The cores on which a mover's threads copy."""

    def __init__(self, threads: int) -> None:
        self._taken: list[int | None] = [None] * threads
        self._owed = self._no_offers_until = self._alert_until = 0.0

    def take(self, thread: int) -> None:
        """Move the calling thread to a core without a copy, if its own has one. It stays free."""
        if _current_core() in self._taken:
            allowed = os.sched_getaffinity(0)
            if free := allowed.difference(self._taken):
                with suppress(OSError):  # the cpuset may have just changed
                    os.sched_setaffinity(0, free)
                    os.sched_setaffinity(0, allowed)
        self._taken[thread] = _current_core()

    def leave(self, thread: int) -> None:
        self._taken[thread] = None

    def note_get(self, size: int) -> None:
        if size <= SHORT_GET_BYTES:
            self._alert_until = time.monotonic() + _ALERT_SECONDS

    def steps_between_offers(self, put_size: int, plan: Plan) -> int:
        """How often a put offers its core to threads that wait for it. 0 is never."""
        if put_size < _LARGE_PUT or (now := time.monotonic()) < self._no_offers_until:
            return 0
        size = _ALERT_OFFER_BYTES if now < self._alert_until else _OFFER_BYTES
        return max(size * len(plan.rows) // plan.size, 1)

    def note_offers(self, lent: float, copied: float) -> None:
        """Count the seconds of a chunk with offers. Else busy threads would starve puts."""
        self._owed = max(self._owed + min(lent, _LONGEST_TURN_SECONDS) - copied, 0.0)
        if self._owed > _MOST_OWED_SECONDS:
            self._owed, self._no_offers_until = 0.0, time.monotonic() + _NO_OFFERS_SECONDS
