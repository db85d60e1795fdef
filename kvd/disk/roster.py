"""Which drives have been in use together, and which of them have missed a removal.

Every drive's header has both lists. So a drive that returns after a restart is known to be stale.
One that has been away since the start has told no id, so its path is noted too.
"""

import secrets
from collections.abc import Collection, Iterable
from pathlib import Path

from kvd.disk.drive import checksum
from kvd.disk.format import Header

_MOST = 300  # in each list: more than there can be drives, and few enough for a header


def new_id() -> str:
    return secrets.token_hex(8)


def _id_of(path: Path) -> str:
    return f"{checksum(bytes(path)):016x}"


class Roster:
    def __init__(self) -> None:
        self._known: dict[str, None] = {}
        self._missed: dict[str, bool] = {}  # True if it was during an earlier run
        self._caught_up: set[str] = set()  # paths, which an older header may still list

    @property
    def lists(self) -> tuple[list[str], list[str]]:
        """`known` and `missed`, for a header."""
        return list(self._known)[-_MOST:], list(self._missed)[-_MOST:]

    def learn(self, header: Header) -> None:
        self._known |= dict.fromkeys(header.known)
        for id in header.missed:
            if id not in self._caught_up:
                self._missed.setdefault(id, True)

    def enter(self, id: str, path: Path) -> None:
        """Note that a drive has taken every removal so far."""
        self._known.pop(id, None)
        self._known[id] = None
        if self._missed.pop(_id_of(path), None) is not None:
            self._caught_up.add(_id_of(path))

    def note_removal(self, reached: Collection[str], away: Iterable[Path]) -> None:
        """Note that only the drives with these ids have taken a removal."""
        for id in [*(id for id in self._known if id not in reached), *map(_id_of, away)]:
            self._known.pop(id, None)
            self._missed.setdefault(id, False)

    def has_missed(self, id: str) -> bool:
        """If so, the drive takes a new id once it has caught up."""
        return id in self._missed

    def is_stale(self, id: str, path: Path) -> bool:
        """Whether nobody knows any more what the drive has missed."""
        return self._missed.get(id, False) or self._missed.get(_id_of(path), False)
