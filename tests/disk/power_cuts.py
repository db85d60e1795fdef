"""Records what this process writes to its drives, and gives the files that a power cut may leave.

It knows no format. A drive keeps what was synced, and of the rest any sectors in any order.
"""

import os
import threading
from pathlib import Path
from typing import NamedTuple

from kvd.disk.drive import batch, folder
from tests.disk.faults import path_of

PAGE, SECTOR = 4096, 512


class Write(NamedTuple):
    name: str
    offset: int
    data: bytes


class Resize(NamedTuple):
    name: str
    size: int


class Sync(NamedTuple):
    name: str
    began: int  # it covers only the events before this one


def files_in(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def restore(root, files):
    """Leave just these files under `root`."""
    for path in root.rglob("*"):
        if path.is_file() and str(path.relative_to(root)) not in files:
            path.unlink()
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        # In place: a file system flushes a file that was emptied and written again.
        with open(os.open(root / name, os.O_RDWR | os.O_CREAT, 0o600), "wb") as file:
            file.write(data)
            file.truncate()


class Recording:
    """The writes, resizes and syncs under `root`, until `monkeypatch` is undone."""

    def __init__(self, monkeypatch, root):
        self.root, self.events, self._start = root, [], files_in(root)
        move, resize, lock = batch.move, folder.OpenFile.resize, threading.Lock()

        def recorded_move(fd, rows, write, *rest):
            if not write or not (name := self._name(fd)):
                return move(fd, rows, write, *rest)
            with lock:
                code = move(fd, rows, write, *rest)
                with open(root / name, "rb") as file:
                    for start, end in _pages(rows[:, [batch.OFFSET, batch.SIZE]].tolist()):
                        data = os.pread(file.fileno(), end - start, start)
                        self.events.append(Write(name, start, data))
            return code

        def recorded_resize(file, size):
            if name := self._name(file.fd):
                self.events.append(Resize(name, size))
            resize(file, size)

        def recorded_sync(fd):
            if name := self._name(fd):
                self.events.append(Sync(name, len(self.events)))

        monkeypatch.setattr(batch, "move", recorded_move)
        monkeypatch.setattr(folder.OpenFile, "resize", recorded_resize)
        monkeypatch.setattr(os, "fsync", recorded_sync)
        monkeypatch.setattr(os, "fdatasync", recorded_sync)

    def after_all(self):
        return _applied(self._start, [e for e in self.events if not isinstance(e, Sync)])

    def cuts(self, rng):
        """For each prefix of the events: its length, how the power cut went, and the files."""
        safe, unsynced = self._start, {}
        yield 0, "nothing written", safe
        for number, event in enumerate(self.events):
            if isinstance(event, Sync):
                covered = [
                    n for n, e in unsynced.items() if e.name == event.name and n < event.began
                ]
                safe = _applied(safe, [unsynced.pop(n) for n in covered])
            else:
                unsynced[number] = event
            for how, kept in _survivors(rng, list(unsynced.values())).items():
                yield number + 1, how, _applied(safe, kept)

    def _name(self, fd):
        path = Path(path_of(fd))
        if path.is_relative_to(self.root) and path.is_file():
            return str(path.relative_to(self.root))
        return None


def _pages(ranges):
    """The runs of whole pages that these (offset, size) touch."""
    runs = []
    for offset, size in ranges:
        start, end = offset // PAGE * PAGE, -(-(offset + size) // PAGE) * PAGE
        if runs and runs[-1][0] <= start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    return runs


def _survivors(rng, events):
    shuffled, sectors = rng.sample(events, len(events)), [s for e in events for s in _sectors(e)]
    return {
        "all dropped": [],
        "all kept": events,
        "only the last kept": events[-1:],
        "some kept, reordered": [event for event in shuffled if rng.random() < 0.6],
        "torn": [sector for sector in sectors if rng.random() < 0.8],
    }


def _sectors(event):
    if isinstance(event, Resize):
        return [event]
    starts = range(0, len(event.data), SECTOR)
    return [Write(event.name, event.offset + n, event.data[n : n + SECTOR]) for n in starts]


def _applied(files, events):
    changed = {name: bytearray(files.get(name, b"")) for name in {event.name for event in events}}
    for event in events:
        file = changed[event.name]
        if isinstance(event, Resize):
            file[:] = file[: event.size].ljust(event.size, b"\0")
        elif event.offset + len(event.data) <= len(file):  # or else its resize was lost
            file[event.offset : event.offset + len(event.data)] = event.data
    return files | {name: bytes(file) for name, file in changed.items()}
