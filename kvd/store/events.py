"""The stream of the store's events: blocks stored and removed, in batches, for any listener.

Compiled code appends to one fixed ring, and each listener has a cursor in it. Nothing waits for a
listener: one that falls a whole ring behind is told so, and can start again from a scan.

Events tell only what happens to the pool, and can be lost. So a tier that keeps blocks after the
pool has evicted them must be given each removal and clear directly as well.
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from enum import IntEnum

import numpy as np

from kvd.geometry.model import Space
from kvd.geometry.shard import Want
from kvd.store.index import blocks, event_ring, prefix
from kvd.store.index.index import Index
from kvd.store.index.tables import EVENT, MAX_IDS

_READ_EVENTS = 1 << 14  # so that a read takes about a millisecond


class EventKind(IntEnum):
    """What happened to a block. All but the first mean that all of it has left the pool."""

    STORED = event_ring.STORED  # a put or a pull committed some of it, or a scan found it
    EVICTED = event_ring.EVICTED  # for its memory, its row, or its model's place in the catalog
    REMOVED = event_ring.REMOVED  # by key
    CLEARED = event_ring.CLEARED


class EventsLost(Exception):
    """A listener fell too far behind. Its cursor has moved on to the present."""


class Batch:
    """Events of one space, oldest first. Listeners share the arrays, and must not change them.

    A block is STORED once for each commit, so often more than once. One that is removed during
    its first write has no STORED at all.
    """

    def __init__(self, index: Index, space: Space, events: np.ndarray) -> None:
        self._index = index
        self.space = space
        self.kinds: np.ndarray = events["kind"]
        self.keys: np.ndarray = events["key"]  # packed
        self.rows: np.ndarray = events["row"].astype(np.int64)  # where each block was then

    def whole(self) -> np.ndarray:
        """For each event, whether its block is still in its row, and has every shard and layer.

        It is as of this call, so that no put pays for it. Any later change has its own event.
        """
        names = self._index.tables.names.take(self.rows)
        same = (names["space"] != 0) & (names["space"] == self._index.catalog.find(self.space))
        for column, expected in zip([*names["key"].T, names["key_size"]], self.keys.T, strict=True):
            same &= column == expected  # NumPy is slow along a short axis
        wants = (Want(self.space.whole),)
        return prefix.whole_blocks(self._index, self.space, self.rows * same, wants)


class Listener:
    """One reader's place in the stream. Close it, so that the store can stop recording."""

    def __init__(self, stream: "EventStream", wake: Callable[[], None]) -> None:
        self._stream = stream
        self._scan = range(0)  # the rows that a scan has yet to visit
        self.wake = wake
        self.cursor = stream.end  # the number of the next event to read

    @property
    def unread(self) -> int:
        """How many events, and rows of a scan, are still to be read."""
        return self._stream.end - self.cursor + len(self._scan)

    def read(self) -> list[Batch]:
        """The next events. Read again while some are `unread`. Raises EventsLost."""
        stream, start = self._stream, self.cursor
        if start < stream.oldest:
            self.cursor = stream.end
            raise EventsLost(f"{stream.end - start} events were skipped; scan the store")
        self.cursor, batches = stream.read(start)
        # A scan shows the present, so no older event may follow it.
        if self._scan and self.cursor == stream.end:
            rows, self._scan = self._scan[:_READ_EVENTS], self._scan[_READ_EVENTS:]
            return batches + stream.blocks_in(np.arange(rows.start, rows.stop))
        return batches

    def scan(self) -> None:
        """Have the next reads tell every block of the pool as STORED, among the new events.

        That is how a listener learns of recovered blocks, and how it starts again after a loss.
        """
        self._scan = range(self._stream.used_rows)

    def close(self) -> None:
        self._stream.forget(self)


class EventStream:
    """The ring of an index, and its listeners."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._ring = index.tables.events
        self._listeners: dict[Listener, None] = {}
        self._announced = 0
        self._last_read: tuple[int, int, list[Batch]] = (0, 0, [])
        # Spaces that have left the catalog, under numbers that sort before the catalog's own.
        self._retired: dict[int, Space] = {}
        self._retirements: deque[tuple[int, list[int]]] = deque()  # `end` then, and the aliases
        self._first_alias = -(1 << 62)
        index.catalog.on_retire, index.catalog.on_evict = self._retire, self.announce

    @property
    def end(self) -> int:
        """The number that the next event will have."""
        return int(self._index.state["events"])

    @property
    def oldest(self) -> int:
        """The number of the oldest event in the ring."""
        return max(self.end - len(self._ring), 0)

    @property
    def used_rows(self) -> int:
        return self._index.used_rows

    def listen(self, wake: Callable[[], None]) -> Listener:
        listener = Listener(self, wake)
        self._listeners[listener] = None
        self._index.state["listeners"] = len(self._listeners)
        return listener

    def forget(self, listener: Listener) -> None:
        self._listeners.pop(listener, None)
        self._index.state["listeners"] = len(self._listeners)

    def announce(self) -> None:
        """Wake the listeners if there are new events. It follows all that can store or remove."""
        if self._listeners and self._announced != (end := self.end):
            self._announced = end
            for listener in self._listeners:
                listener.wake()

    def read(self, start: int) -> tuple[int, list[Batch]]:
        """Some events from `start` on, which must be in the ring, and the number of the next."""
        place = start % len(self._ring)
        events = self._ring[place : place + min(self.end - start, _READ_EVENTS)]
        stop = start + len(events)
        # Listeners that keep up all ask for the same.
        if events.size and self._last_read[:2] != (start, stop):
            self._last_read = start, stop, self._batches(events)
        return stop, self._last_read[2].copy() if events.size else []

    def blocks_in(self, rows: np.ndarray) -> list[Batch]:
        """A STORED event for each of these rows that has a block with a committed piece."""
        events = np.empty(len(rows), EVENT)
        return self._batches(events[: blocks.describe_stored(self._index.tables, rows, events)])

    def _batches(self, events: np.ndarray) -> list[Batch]:
        """One for each space: evictions mix spaces, and a batch for each run would be too many."""
        if not len(events):
            return []
        events = events.take(events["space"].argsort(kind="stable"))  # a copy
        numbers, spaces = events["space"], self._index.catalog.spaces
        starts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()]
        batches = []
        for start, stop in itertools.pairwise([*starts, len(events)]):
            number = int(numbers[start])
            space = spaces[number] if number > 0 else self._retired[number]
            batches.append(Batch(self._index, space, events[start:stop]))
        return batches

    def _retire(self, spaces: Mapping[int, Space]) -> None:
        """Renumber the ring's events of spaces whose numbers the catalog is about to use again."""
        numbers = self._ring["space"][: self.end]
        is_retiring = np.zeros(MAX_IDS, np.bool_)
        is_retiring[list(spaces)] = True
        places = np.flatnonzero(is_retiring.take(numbers, mode="clip"))  # an alias counts as 0
        if len(places):
            present = np.flatnonzero(np.bincount(numbers[places])).tolist()
            numbers[places] += self._first_alias
            retired = {self._first_alias + number: spaces[number] for number in present}
            self._first_alias += MAX_IDS
            self._retired |= retired
            self._retirements.append((self.end, list(retired)))
        for _ in range(2):  # more than were added
            if self._retirements and self._retirements[0][0] <= self.oldest:
                for alias in self._retirements.popleft()[1]:
                    del self._retired[alias]
