"""Which drives have been in use together, and which of them have missed a removal.

Every drive's header has both lists. So a drive that returns after a restart is known to be stale.
"""

import secrets
from collections.abc import Collection

from kvd.disk.format import Header

_MOST = 300  # in each list: more than there can be drives, and few enough for a header


def new_id() -> str:
    return secrets.token_hex(8)


class Roster:
    def __init__(self) -> None:
        self._known: dict[str, None] = {}
        self._missed: dict[str, bool] = {}  # True if it was during an earlier run

    @property
    def lists(self) -> tuple[list[str], list[str]]:
        """`known` and `missed`, for a header."""
        return list(self._known)[-_MOST:], list(self._missed)[-_MOST:]

    def learn(self, header: Header) -> None:
        self._known |= dict.fromkeys(header.known)
        for id in header.missed:
            self._missed.setdefault(id, True)

    def enter(self, id: str) -> None:
        self._known.pop(id, None)
        self._known[id] = None

    def note_removal(self, reached: Collection[str]) -> None:
        """Note that only the drives with these ids have taken a removal."""
        for id in [id for id in self._known if id not in reached]:
            del self._known[id]
            self._missed.setdefault(id, False)

    def has_missed(self, id: str) -> bool:
        """If so, the drive takes a new id once it has caught up."""
        return id in self._missed

    def is_stale(self, id: str) -> bool:
        """Whether nobody knows any more what the drive has missed."""
        return self._missed.get(id, False)
