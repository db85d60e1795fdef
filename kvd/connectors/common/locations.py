"""Follows which of the daemon's tiers hold some keys. No method waits for the daemon.

An event only says which keys to ask about again. One thread asks, so that the last answer for a key
is true whatever the order in which events and answers arrive.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable

import numpy as np

import kvd
from kvd.connectors.common.background import Connection
from kvd.connectors.common.logs import FailureLog

RETRY_AFTER = 0.2
_KEYS_PER_CALL = 4096
_ENDLESS = 1 << 40  # more blocks than any chain has

# Of a block: its gap in the pool, its gap in pool and disk together, and whether the disk has it.
# A gap is for how many blocks, from this one on, the model cannot resume for lack of it: 0 if all
# groups have it, 1 without its state, a window's length without that, and else for good.
Location = tuple[int, int, bool]
NOWHERE: Location = _ENDLESS, _ENDLESS, False


class Locations:
    """Keeps a watch on the daemon. Without one, every key is `NOWHERE`.

    Only `groups` count. Another thread calls `wake` when answers arrive and none were waiting.
    """

    def __init__(
        self, socket: str | None, model: kvd.Model, groups: Iterable[str], wake: Callable[[], None]
    ) -> None:
        self._connection, self._model, self._wake = Connection(socket), model, wake
        self._gaps = {group: len(model.needed(_ENDLESS, group)) for group in groups}
        self._closed = threading.Event()
        self._watch: kvd.Watch | None = None
        self._is_synced = False
        self._lock = threading.Condition()
        self._followed: set[bytes] = set()
        self._due: dict[bytes, None] = {}
        self._answers: dict[bytes, Location] = {}
        self._asked_at: float | None = None  # of the open call, or of the next
        for name, run in ("kvd-watch", self._keep_watching), ("kvd-locate", self._keep_locating):
            threading.Thread(target=run, name=name, daemon=True).start()

    def follow(self, keys: list[bytes]) -> None:
        """Has these keys answered now, and after every change."""
        with self._lock:
            self._followed.update(keys)
            self._ask(keys)

    def forget(self, keys: list[bytes]) -> None:
        with self._lock:
            self._followed.difference_update(keys)
            for key in keys:
                self._due.pop(key, None)
                self._answers.pop(key, None)

    def forget_all(self) -> None:
        with self._lock:
            for keys in self._followed, self._due, self._answers:
                keys.clear()

    def has_answers(self, patience: float) -> bool:
        """Whether some are in, or are awaited for less than `patience` seconds."""
        asked_at = self._asked_at  # first: it is cleared only once its answers are in
        return bool(self._answers) or (
            asked_at is not None and time.monotonic() - asked_at < patience
        )

    def answers(self, limit: int) -> list[tuple[bytes, Location]]:
        """Takes the oldest answers. A key has at most one, which is its latest."""
        with self._lock:
            return [(key, self._answers.pop(key)) for key in _first(self._answers, limit)]

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._lock.notify()
        self._end_watch()

    def _ask(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._due.update(dict.fromkeys(keys))
            if self._due and self._asked_at is None:
                self._asked_at = time.monotonic()
                self._lock.notify()

    def _set_synced(self, is_synced: bool) -> None:
        with self._lock:
            self._is_synced = is_synced
            self._ask(self._followed)

    def _end_watch(self) -> None:
        if watch := self._watch:
            watch.close()

    def _keep_watching(self) -> None:
        failures = FailureLog("KV events")
        while not self._closed.is_set():
            try:
                self._read_events(failures)
            except kvd.Error as error:
                failures.note(error)
            if self._is_synced:
                self._set_synced(False)
            self._closed.wait(RETRY_AFTER)
        self._connection.close()

    def _read_events(self, failures: FailureLog) -> None:
        with self._connection.client().watch(self._model, snapshot=False) as watch:
            self._watch = watch
            if self._closed.is_set():
                return
            for event in watch:
                if event.kind == "synced":  # it also follows each loss of events
                    failures.note(None)
                    self._set_synced(True)
                with self._lock:
                    self._ask(filter(self._followed.__contains__, event.keys))

    def _keep_locating(self) -> None:
        while keys := self._next_keys():
            locations = self._locate(keys)
            with self._lock:
                is_first = not self._answers
                answers = zip(keys, locations, strict=False)
                self._answers.update(answer for answer in answers if answer[0] in self._followed)
            if is_first:
                self._wake()

    def _next_keys(self) -> list[bytes]:
        """Waits for keys to ask about. There are none once this is closed."""
        with self._lock:
            while not (self._due or self._closed.is_set()):
                self._asked_at = None
                self._lock.wait()
            self._asked_at = time.monotonic()
            keys = [] if self._closed.is_set() else _first(self._due, _KEYS_PER_CALL)
            for key in keys:
                del self._due[key]
            return keys

    def _locate(self, keys: list[bytes]) -> Iterable[Location]:
        if not self._is_synced:
            return itertools.repeat(NOWHERE)
        try:
            tiers = self._connection.client().locate(self._model, keys)
        except kvd.Error:
            self._end_watch()  # the next one asks about all keys again
            return itertools.repeat(NOWHERE)
        pool = np.array([tiers["pool"][group] for group in self._gaps])
        disk = np.zeros_like(pool)
        if "disk" in tiers:
            disk[:] = [tiers["disk"][group] for group in self._gaps]
        gaps = np.array(list(self._gaps.values()))[:, None]
        in_pool, in_either = ((gaps * ~held).max(0).tolist() for held in (pool, pool | disk))
        return zip(in_pool, in_either, disk.max(0).tolist(), strict=True)


def _first(keys: Iterable[bytes], count: int) -> list[bytes]:
    return list(itertools.islice(keys, count))
