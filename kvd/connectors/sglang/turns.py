"""Gives requests turns at the daemon's pool, when their hits on disk do not fit in it at once."""

from kvd.connectors.sglang.prefix import Phase, Prefix

PATIENCE = 10.0  # seconds, after which a request takes the part of its hit that it gets


class Turns:
    """All ranks tell it the same in the same step, so it has no clock."""

    def __init__(self) -> None:
        self._leased: dict[Prefix, None] = {}  # each makes room when it ends
        self._crowded: dict[Prefix, int] = {}  # with the count of releases when it last asked
        self._releases = 0
        self._turn: Prefix | None = None  # it asks again, alone, or each would get only a part

    def asks(self, prefix: Prefix) -> None:
        self._leased[prefix] = None

    def waits(self, prefix: Prefix) -> bool:
        """Whether a crowded request should give its lease back, and ask again later."""
        is_last_word = self._crowded.get(prefix) == self._releases and len(self._leased) == 1
        if not is_last_word:
            del self._leased[prefix]
            self._crowded.setdefault(prefix, -1)
        return not is_last_word

    def ends(self, prefix: Prefix) -> None:
        self._crowded.pop(prefix, None)
        if prefix in self._leased:
            del self._leased[prefix]
            self._releases += bool(prefix.stored)

    def next(self) -> Prefix | None:
        """The request that should ask again now, if any."""
        if self._turn and self._turn.phase is Phase.ASKING:
            return None
        waiting = (one for one in self._crowded if one.phase is Phase.CROWDED and one.is_wanted)
        first = next(waiting, None)
        if not first or (self._leased and self._crowded[first] == self._releases):
            return None
        self._turn, self._crowded[first] = first, self._releases
        return first
