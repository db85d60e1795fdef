"""The leases that an engine holds on one node's daemon. No method waits for the daemon."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Literal, NamedTuple

import kvd
from kvd.client.lease import explanation_of
from kvd.connectors.common.background import BackgroundThread, Connection
from kvd.connectors.common.logs import FailureLog, log
from kvd.geometry.limits import MAX_KEYS
from kvd.protocol.hits import Explanation

TTL = 60.0
RENEW_EVERY = TTL / 4
# A pull may rightly be slow, so a daemon that is quiet for this long is asked for a sign of life.
PROBE_AFTER = 0.05
# A pull from a live daemon that takes longer is given up, and the request computes.
PULL_LIMIT = 20.0


class LeaseCall(NamedTuple):
    """One piece of work for `Leases`. It can be pickled, for the engine's other nodes.

    - `lookup` leases the leading blocks that are stored, or that `tickets` can pull.
    - `promise` leases blocks that are yet to be saved, for the ticket of a hand-off.
    - `settle` leaves the promise `number` to its reader, or ends it if blocks are missing.
    - `release` ends the lease `number`, and those behind `tickets`.
    - `retain` and `unretain` pass on a router's hint for `lease_id`. They have no number.
    """

    verb: Literal["lookup", "promise", "settle", "release", "retain", "unretain"]
    number: int  # the caller's name for the lease
    keys: Sequence[bytes] = ()
    tickets: Sequence[str] = ()
    lease_id: str = ""
    ttl: float = 0.0


class LeaseAnswer(NamedTuple):
    """The outcome of a `lookup` or a `promise`."""

    number: int
    blocks: int | None  # None: the daemon is absent or stalled
    ticket: str | None = None
    crowded: bool = False  # the disk has more, for which other leases left no room
    explanation: Explanation | None = None  # of a lookup without tickets


def _failed(number: int) -> LeaseAnswer:
    return LeaseAnswer(number, 0, explanation=Explanation(b"", MAX_KEYS, "failed"))


class Leases:
    """Takes, renews and ends leases in the background. All methods are for one thread.

    A daemon that is silent for `timeout` seconds counts as stalled. If some groups are only handed
    off, a lookup without tickets asks for the `reused` shards alone.
    """

    def __init__(
        self,
        socket: str | None,
        timeout: float,
        model: kvd.Model,
        shards: list[kvd.Shard] | None,
        reused: list[kvd.Shard] | None = None,
    ) -> None:
        self._model, self._shards, self._timeout = model, shards, timeout
        self._reused = reused or shards
        self._connection = Connection(socket)
        self._calls = BackgroundThread("kvd-leases")
        # Ending a ticket reaches another node, whose silence must not look like this one's.
        self._peer_calls = BackgroundThread("kvd-tickets")
        self._failures = FailureLog("lookups")
        self._hint_failures = FailureLog("hints")
        self._arrived: deque[LeaseAnswer] = deque()
        # The engine's thread has these:
        self._asked: dict[int, float] = {}
        self._probed = self._renewed = time.monotonic()
        self._probe = self._calls.submit(self._connect)
        # And the background threads these:
        self._was_absent = False
        self._held: dict[int, tuple[LeaseCall, Future]] = {}

    @property
    def stalled(self) -> bool:
        return not self._probe.done() and time.monotonic() - self._probed > self._timeout

    def submit(self, call: LeaseCall) -> None:
        if call.verb in ("lookup", "promise"):
            self._asked[call.number] = time.monotonic()
            if self.stalled:
                return
        elif call.verb == "retain" and self.stalled:  # its keys would pile up
            return
        self._calls.submit(getattr(self, f"_{call.verb}"), call)

    def answers(self) -> list[LeaseAnswer]:
        """The new answers: each `lookup` and `promise` gets one, in time.

        Call it in every step, since it also renews the leases.
        """
        answers = []
        while self._arrived:
            answer = self._arrived.popleft()
            if self._asked.pop(answer.number, None) is not None:
                answers.append(answer)
        now = time.monotonic()
        if self._asked:
            stalled = self.stalled
            for number in [n for n, at in self._asked.items() if stalled or now - at > PULL_LIMIT]:
                del self._asked[number]
                answers.append(LeaseAnswer(number, None) if stalled else _failed(number))
                self.submit(LeaseCall("release", number))
            if stalled:
                self._failures.note(TimeoutError(f"the daemon is silent for {self._timeout} s"))
        if now - next(iter(self._asked.values()), now) > PROBE_AFTER:
            self.probe()
        if now - self._renewed > RENEW_EVERY:
            self._renewed = now
            self._calls.submit(self._renew)
        return answers

    def probe(self) -> None:
        """Asks for a sign of life, so that `stalled` can become true."""
        now = time.monotonic()
        if self._probe.done() and now - self._probed > PROBE_AFTER:
            self._probed, self._probe = now, self._calls.submit(self._ping)

    def close(self) -> None:
        """Ends the leases of all lookups, unless the daemon takes longer than `timeout`."""
        wait([self._calls.submit(self._release_lookups)], self._timeout)
        # The releases have queued calls of their own, on both threads.
        wait([calls.submit(bool) for calls in (self._calls, self._peer_calls)], self._timeout)
        self._calls.submit(self._connection.close)
        self._calls.stop()
        self._peer_calls.stop()

    def _release_lookups(self) -> None:
        for call, _ in list(self._held.values()):
            if call.verb == "lookup":
                self._release(call)

    def _connect(self) -> None:
        try:
            self._connection.client()
        except kvd.Error as error:
            self._failures.note(error)

    def _ping(self) -> None:
        self._connection.client().lookup(self._model, [])

    def _lookup(self, call: LeaseCall) -> None:
        try:
            if self._was_absent:  # a blocking call finds a daemon that has only just come back
                self._ping()
            shards = self._shards if call.tickets else self._reused
            future = self._connection.client().pull(
                self._model, call.keys, list(call.tickets) or None, shard=shards
            )
        except Exception as error:
            future = Future()
            future.set_exception(error)
        self._hold(call, future)

    def _promise(self, call: LeaseCall) -> None:
        """Leases blocks that are yet to be saved, for the sake of the ticket."""
        future: Future = Future()
        try:
            future.set_result(
                self._connection.client().lease(
                    self._model, call.keys, shard=self._shards, ttl=TTL, pending=True
                )
            )
        except Exception as error:
            future.set_exception(error)
        self._hold(call, future)

    def _settle(self, call: LeaseCall) -> None:
        """Leaves a kept promise to its reader, and ends a broken one, lest the reader wait."""
        promise, future = self._held.pop(call.number, (None, None))
        if promise is None or future is None:
            return
        stored = self._connection.client().lookup(self._model, promise.keys, shard=self._shards)
        if stored == len(promise.keys):
            future.result().renew()
        else:
            log.warning("kvd: a hand-off was not saved in full, so decode will compute it")
            future.result().release()

    def _release(self, call: LeaseCall) -> None:
        _, future = self._held.pop(call.number, (None, None))
        if future and future.done():
            self._end(future)  # at once: the next lookup may need the room
        elif future:
            future.add_done_callback(lambda done: self._calls.submit(self._end, done))
        for ticket in call.tickets:
            self._peer_calls.submit(self._connection.client().release, ticket)

    def _retain(self, call: LeaseCall) -> None:
        self._hint(lambda c: c.retain(self._model, call.keys, call.lease_id, ttl=call.ttl))

    def _unretain(self, call: LeaseCall) -> None:
        self._hint(lambda client: client.unretain(self._model, call.lease_id))

    def _hint(self, send: Callable[[kvd.Client], object]) -> None:
        try:
            send(self._connection.client())
        except kvd.Error as error:
            self._hint_failures.note(error)
        else:
            self._hint_failures.note(None)

    def _end(self, future: Future) -> None:
        if not future.exception():
            future.result().release()

    def _renew(self) -> None:
        for _, future in self._held.values():
            if future.done() and not future.exception():
                with contextlib.suppress(kvd.Error):  # it has lapsed, and its load may miss
                    future.result().renew()

    def _hold(self, call: LeaseCall, future: Future) -> None:
        self._held[call.number] = call, future
        future.add_done_callback(partial(self._answer, call))

    def _answer(self, call: LeaseCall, future: Future) -> None:
        error = future.exception()
        self._was_absent = isinstance(error, kvd.Unavailable)
        if error is None:
            lease = future.result()
            ticket = lease.ticket if call.verb == "promise" else None
            told = lease.crowded, explanation_of(lease)
            self._arrived.append(LeaseAnswer(call.number, lease.count, ticket, *told))
        elif self._was_absent:
            self._arrived.append(LeaseAnswer(call.number, None))
        else:
            self._arrived.append(_failed(call.number))
        if error and call.tickets:
            log.warning("kvd: a hand-off failed, so decode looks in its own cache: %s", error)
        else:
            self._failures.note(error)
