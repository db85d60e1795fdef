"""A router that is stricter than the real ones, and a way to lose a watch's events."""

import queue
import threading
from unittest import mock

import kvd

MEDIA = "CPU", "STORAGE"


class Index:
    """Each medium's hashes. It fails on one that is told twice, or before its parent."""

    def __init__(self):
        self.held = {medium: {} for medium in MEDIA}  # by hash: its parent, and its content

    def store(self, medium, parent, hashes, contents):
        assert hashes
        known = MEDIA if medium == "STORAGE" else [medium]
        assert parent is None or any(parent in self.held[one] for one in known), "an orphan"
        for name, content in zip(hashes, contents, strict=True):
            assert name not in self.held[medium], "announced twice"
            self.held[medium][name] = parent, content
            parent = name

    def remove(self, medium, hashes):
        for name in hashes:
            del self.held[medium][name]

    def match(self, contents):
        """The leading blocks in CPU, and those with the ones in STORAGE behind them."""
        parent, count, counts = None, 0, []
        for medium in MEDIA:
            edges = {edge: name for name, edge in self.held[medium].items()}
            while count < len(contents) and (parent, contents[count]) in edges:
                parent, count = edges[parent, contents[count]], count + 1
            counts.append(count)
        return tuple(counts)


class LossyWatches:
    """Between `lose` and `tell`, this process's watches drop events, as for a slow reader.

    Make it before the watches.
    """

    def __init__(self):
        self._losing, self._queues = threading.Event(), []
        self._patch = mock.patch.object(kvd.Watch, "__iter__", lambda watch: self._read(watch))
        self._patch.start()

    def lose(self):
        self._losing.set()

    def tell(self):
        self._losing.clear()
        for events in self._queues:
            for kind in "lost", "synced":
                events.put(kvd.Event(kind, "", "", [], b""))

    def close(self):
        self._patch.stop()

    def _read(self, watch):
        self._queues.append(events := queue.SimpleQueue())
        threading.Thread(target=self._relay, args=(watch, events), daemon=True).start()
        while not isinstance(event := events.get(), StopIteration):
            if isinstance(event, Exception):
                raise event
            yield event

    def _relay(self, watch, events):
        try:
            while event := next(watch):
                if not (self._losing.is_set() and event.keys):
                    events.put(event)
        except (StopIteration, kvd.Error) as end:
            events.put(end)
