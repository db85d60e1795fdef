"""What a pull knows of one source."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from kvd.errors import PullFailed
from kvd.fetch.inventory import Inventories
from kvd.fetch.source import Copy, Query, Source
from kvd.geometry.model import Space

log = logging.getLogger(__name__)


class Subscription:
    """A source's latest offer, and its first failure. It calls `changed` after each."""

    def __init__(self, source: Source, changed: Callable[[], None]) -> None:
        self.source = source
        self.offered: Inventories = {}
        self.has_offered = False
        self.has_lost = False  # a block that it had offered
        self.failure: PullFailed | None = None
        self._changed = changed
        self._lost: dict[Space, np.ndarray] = {}  # left out of its later offers too

    async def follow(self, query: Query) -> None:
        """Take the source's offers, until this is cancelled or the source fails."""
        try:
            await self.source.offer(query, self._take)
        except PullFailed as error:
            self.fail(error)
        except Exception as error:
            log.exception("a pull failed")
            self.fail(PullFailed(f"the daemon failed ({error!r}); see its log, and report this"))

    async def fill(self, copies: Sequence[Copy]) -> bool:
        """Have the source fill slots. False if it has lost blocks, which then leave its offer."""
        try:
            lost = await self.source.fill(copies)
        except PullFailed as error:
            self.fail(error)
            raise PullFailed(str(self.failure)) from None
        if len(lost):
            self.has_lost = True
            self.leave_out(copies[0].frame.space, lost)
        return not len(lost)

    def leave_out(self, space: Space, positions: Sequence[int] | np.ndarray) -> None:
        """Do without these blocks of the source, whatever it offers."""
        self._lost[space] = np.append(self._lost.get(space, np.arange(0)), positions)
        if self.has_offered:
            self._take(self.offered)

    def fail(self, error: PullFailed) -> None:
        """Record a failure, unless there was one before."""
        # A copy, since the error's traceback leads back here, and would make a reference cycle.
        self.failure = self.failure or type(error)(str(error))
        self._changed()

    def check(self) -> None:
        """Raise PullFailed if the source has failed."""
        if self.failure:
            raise PullFailed(str(self.failure))

    def _take(self, offered: Inventories) -> None:
        sound = {space: offered[space].without(lost) for space, lost in self._lost.items()}
        self.offered, self.has_offered = offered | sound, True
        self._changed()
