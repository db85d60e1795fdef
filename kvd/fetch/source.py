"""The interface between a pull and whatever it takes blocks from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from kvd.errors import PullFailed
from kvd.fetch.inventory import Inventories, Inventory
from kvd.fetch.selection import travelling_bytes
from kvd.geometry.model import Model, Space
from kvd.geometry.piece import Frame, Piece


class TimedOut(PullFailed):
    """A source kept the pull waiting."""


class Query(NamedTuple):
    """The blocks that a pull asks about: each packed key, in each of a model's spaces."""

    model: Model
    spaces: list[Space]
    keys: np.ndarray


class Copy(NamedTuple):
    """One part of one offered piece of several blocks, and the slots that it goes to.

    `frame` is the slots' layout. It is the piece's own frame, or that frame narrowed to fewer
    layers, heads or tokens. Only the first `piece.length` tokens need to be written.
    """

    piece: Piece
    frame: Frame
    positions: np.ndarray  # of the blocks, among the query's keys
    addresses: np.ndarray  # of their slots, in this process's memory

    @property
    def size(self) -> int:
        """The bytes to write, over all the blocks."""
        return travelling_bytes(self.frame, self.piece.length) * len(self.positions)


class Source(ABC):
    """Offers blocks to one pull, and fills the slots that the pull reserves for them.

    Every method runs on the event loop and must not block it. A source keeps its own deadlines.
    """

    name: str
    """Where the blocks are, for messages. Pulls from sources with the same names take turns."""

    is_local = False
    """Whether it is on this node. A pull asks the others only for what such a source lacks."""

    @abstractmethod
    async def offer(self, query: Query, report: Callable[[Inventories], None]) -> NoReturn:
        """Report what the source has of each block, and keep that ready for `fill`.

        It runs until the pull ends and cancels it, or raises PullFailed. Each report replaces
        the last. A block may be reported as growing only if another report, or a failure, is
        sure to follow: the pull waits for that without a deadline.
        """

    @abstractmethod
    async def fill(self, copies: Sequence[Copy]) -> Sequence[int]:
        """Write offered pieces to slots, while `offer` runs. Calls may overlap.

        The copies are of one space. Once it returns, nothing writes to their slots any more.
        It returns the positions of the blocks that proved to be lost or damaged, normally none,
        and promises that all others are right. The pull then does without those of this source.

        If it raises PullFailed or is cancelled, its writes may still be on their way. The pull
        puts the slots in quarantine, and calls `fence`.
        """

    @abstractmethod
    async def fence(self) -> None:
        """Return once no write of an earlier `fill` can land. That lifts the quarantine.

        It may outlast the pull, and never gives up: a slot that is reused too early is a wrong
        block. It returns at once if each `fill` has returned, or none has begun.
        """


class LocalTier(Protocol):
    """Blocks that this node keeps beyond its pool."""

    def inventory(self, space: Space, keys: np.ndarray) -> Inventory:
        """What a source would offer now."""

    def source(self) -> Source:
        """A local source for one pull."""
