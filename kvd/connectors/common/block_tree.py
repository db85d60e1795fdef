"""The blocks that an engine has used, as a tree of prefixes, and the tiers that can serve each.

A router takes a block to mean that a request can resume after it. So a block counts only where a
lookup or a pull of some chain would count it: behind all its parents, and with a window or a
state, at or before a point where the model can resume.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from kvd.connectors.common.locations import NOWHERE, Location

POOL, DISK = TIERS = 0, 1
# The ways to a block, as in `Location`: a lookup sees the pool, and a pull both tiers.
_LOOKUP, _PULL = _WAYS = 0, 1


class Block:
    """One of kvd's blocks, with the `hashes` of the engine's blocks in it.

    `content` is what else the engine's events say of it.
    """

    __slots__ = (
        *("key", "parent", "depth", "children", "hashes", "content"),
        *("location", "gaps", "reasons", "announced"),
    )

    def __init__(self, key: bytes, parent: "Block | None", hashes: tuple, content: Any) -> None:
        self.key, self.parent, self.hashes, self.content = key, parent, hashes, content
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: list[Block] = []
        self.location = NOWHERE
        # For each way: its own gap or what is left of its parents', so 0 if the model can resume.
        self.gaps: tuple[int, ...] = NOWHERE[:2]
        # And 1 if it can, plus the children that count.
        self.reasons = [0, 0]
        self.announced: tuple[int, ...] = ()  # in these tiers

    @property
    def tiers(self) -> tuple[int, ...]:
        """Where it counts. One in the pool that only a pull reaches costs a read of the disk."""
        if self.reasons[_LOOKUP]:
            return TIERS if self.location[2] else (POOL,)
        return (DISK,) if self.reasons[_PULL] else ()


class BlockTree:
    """`blocks` is in order of use, with every parent after its children."""

    def __init__(self) -> None:
        self.blocks: OrderedDict[bytes, Block] = OrderedDict()
        self._stale = _ParentsFirst(self.blocks)  # their gaps are to be worked out again
        self.changed = _ParentsFirst(self.blocks)  # their tiers may have changed

    @property
    def is_settled(self) -> bool:
        return not (self._stale or self.changed)

    def add(self, key: bytes, parent: Block | None, hashes: tuple, content: Any) -> Block:
        block = self.blocks[key] = Block(key, parent, hashes, content)
        if parent:
            parent.children.append(block)
        return block

    def touch(self, block: Block | None) -> None:
        """Notes a use of the chain that ends in this block."""
        while block:
            self.blocks.move_to_end(block.key)
            block = block.parent

    def remove(self, top: Block) -> list[Block]:
        """Takes out a block and all behind it, and returns them."""
        if top.parent:
            top.parent.children.remove(top)
            for way in _WAYS:
                if top.reasons[way]:
                    self._add_reason(top.parent, way, -1)
        removed = [top]
        for block in removed:
            del self.blocks[block.key]
            removed += block.children
            block.children.clear()
        return removed

    def update(self, answers: Sequence[tuple[bytes, Location]], limit: int) -> None:
        """Takes new locations, and works out what follows for up to `limit` blocks."""
        for key, location in answers:
            block = self.blocks[key]
            if block.location != location:
                block.location = location
                self._stale.push(block)
                self.changed.push(block)
        for block in self._stale.pop(limit):
            before, above = block.gaps, block.parent.gaps if block.parent else (0, 0)
            block.gaps = tuple(max(block.location[way], above[way] - 1) for way in _WAYS)
            if block.gaps == before:
                continue
            for way in _WAYS:
                if change := (block.gaps[way] == 0) - (before[way] == 0):
                    self._add_reason(block, way, change)
            for child in block.children:
                self._stale.push(child)

    def _add_reason(self, block: Block | None, way: int, change: int) -> None:
        while block:
            counted = bool(block.reasons[way])
            block.reasons[way] += change
            if counted == bool(block.reasons[way]):
                return
            self.changed.push(block)
            block = block.parent


class _ParentsFirst:
    """A queue that has each block once, and skips those that have left `blocks`."""

    def __init__(self, blocks: dict[bytes, Block]) -> None:
        self._blocks = blocks
        self._heap: list[tuple[int, bytes]] = []
        self._keys: set[bytes] = set()

    def __bool__(self) -> bool:
        return bool(self._heap)

    def push(self, block: Block) -> None:
        if block.key not in self._keys:
            self._keys.add(block.key)
            heapq.heappush(self._heap, (block.depth, block.key))

    def pop(self, limit: int) -> Iterator[Block]:
        while self._heap and (limit := limit - 1) >= 0:
            _, key = heapq.heappop(self._heap)
            self._keys.remove(key)
            if block := self._blocks.get(key):
                yield block
