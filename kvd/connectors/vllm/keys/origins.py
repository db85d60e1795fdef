"""Which weights and adapter computed each of the engine's pages.

vLLM's own prefix cache outlives both. KV that it serves from earlier ones must not be saved under
today's keys, and nor must any that is computed on top of it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kvd.connectors.vllm.messages import Table
from kvd.connectors.vllm.scheduler.copies.block_tables import ceil_div


class Origin(NamedTuple):
    """The weights, by the count of resets, and the adapter that computed a page."""

    resets: int = 0
    adapter: str | int | None = None  # its name, or its id if it had no name yet
    replacements: int = 0  # pages that were filling when the adapter gave way hold some of both


FIRST = Origin()


class Origins:
    """The origin of each page. That of one that is mixed, or unknown, is None."""

    def __init__(self, tables: dict[int, Table]) -> None:
        self._spans = {index: table.span for index, table in tables.items()}
        self.grid = math.lcm(*self._spans.values())
        self._pages: dict[int, Origin | None] = {}  # those that are not FIRST
        self._late_names: dict[Origin | None, Origin] = {}  # for origins that go by an adapter's id

    def by_id(self, unnamed: Origin) -> Origin:
        """The origin of a request whose adapter has no name yet."""
        return self._late_names.setdefault(unnamed, unnamed)

    def name(self, unnamed: Origin, named: Origin) -> None:
        """Counts the pages that an adapter computed before it had a name as that name's."""
        if unnamed in self._late_names:
            self._late_names[unnamed] = named

    def admit(
        self, blocks: Sequence[Sequence[Any]], reused: int, origin: Origin | None
    ) -> Origin | None:
        """Notes the pages of a request that found `reused` tokens in them. Returns its origin."""
        if origin == FIRST and not self._pages:
            return origin
        for table, span in self._spans.items():
            if any(
                self._of(page) != origin for page in _ids(blocks[table][: ceil_div(reused, span)])
            ):
                origin = None
        for table, span in self._spans.items():
            self.fill(_ids(blocks[table][reused // span :]), origin)
        return origin

    def fill(self, pages: Iterable[int], origin: Origin | None) -> None:
        if origin != FIRST:
            self._pages.update(dict.fromkeys(pages, origin))
        elif self._pages:
            for page in pages:
                self._pages.pop(page, None)

    def copy(self, source: int, target: int) -> None:
        self.fill([target], self._of(source))

    def _of(self, page: int) -> Origin | None:
        origin = self._pages.get(page, FIRST)
        return self._late_names.get(origin, origin)


def _ids(blocks: Sequence[Any]) -> Iterable[int]:
    return (block.block_id for block in blocks if not block.is_null)
