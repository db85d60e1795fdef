"""Decides what an engine tells routers of kvd's blocks, in the engine's own hashes."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import kvd
from kvd.connectors.common.block_tree import POOL, TIERS, Block, BlockTree
from kvd.connectors.common.locations import Locations

# kvd stores no tokens, so they are kept here. The least recently used are withdrawn and forgotten.
MAX_TOKENS, MAX_HASHES, MAX_BLOCKS = 1 << 24, 1 << 20, 1 << 18
# A clear or a restart changes every block at once, and must not hold up a step for long.
TOKENS_PER_STEP = 1 << 16


class Prompt(Protocol):
    """A request's blocks as the engine names them. `index` counts kvd's blocks."""

    def hashes(self, index: int) -> tuple[Hashable, ...]: ...

    def content(self, index: int) -> Any: ...


class Run(NamedTuple):
    """Consecutive blocks that are new in a tier, but for the first `known` of their hashes."""

    tier: int
    parent: Hashable | None  # the hash before the first that is new
    known: int
    blocks: list[Block]


class Announcer:
    """Tells each of the engine's hashes once for each tier, after its parent. It never waits.

    `groups` are those that a hit needs. All methods are for one thread. Another calls `wake` when
    there may be something to `take`.
    """

    def __init__(
        self,
        socket: str | None,
        timeout: float,
        model: kvd.Model,
        groups: Sequence[str],
        wake: Callable[[], None],
    ) -> None:
        self._timeout, self._size = timeout, model.block_tokens
        self._locations = Locations(socket, model, groups, wake)
        self._tree = BlockTree()
        # Two prompts that part inside one of kvd's blocks share the engine's blocks up to there.
        self._holders: list[Counter] = [Counter() for _ in TIERS]
        self._leaving: list[tuple[int, tuple]] = []  # a tier and hashes
        self._void: deque[OrderedDict[bytes, Block]] = deque()  # what is left of former trees

    @property
    def busy(self) -> bool:
        """Whether `take` has work, or will have once a live daemon has answered."""
        has_work = bool(self._leaving or self._void) or not self._tree.is_settled
        return has_work or self._locations.has_answers(self._timeout)

    def use(self, keys: Sequence[bytes], prompt: Prompt) -> None:
        """Follows a chain's blocks from now on, whoever stores them."""
        tree, block, known = self._tree, None, len(keys)
        while known and not block:
            block = tree.blocks.get(keys[known - 1])
            if block and block.hashes != prompt.hashes(known - 1):  # the engine has renamed it
                self._forget(block)
                block = None
            known -= not block
        for index in range(known, len(keys)):
            block = tree.add(keys[index], block, prompt.hashes(index), prompt.content(index))
        tree.touch(block)
        self._locations.follow(list(keys[known:]))
        self._drop_void(len(keys) - known)
        hashes = len(block.hashes) if block else 1
        while len(tree.blocks) > min(MAX_TOKENS // self._size, MAX_HASHES // hashes, MAX_BLOCKS):
            self._forget(next(iter(tree.blocks.values())))

    def check(self, keys: Sequence[bytes]) -> None:
        """Asks about blocks that were just saved, so that `busy` lasts until they are told."""
        blocks = filter(None, map(self._tree.blocks.get, keys))
        self._locations.follow([block.key for block in blocks if POOL not in block.announced])

    def forget(self, is_void: Callable[[Any], bool]) -> None:
        """Withdraws the chains that the engine can no longer load, by their first `content`."""
        for root in [block for block in self._tree.blocks.values() if not block.parent]:
            if is_void(root.content):
                self._forget(root)

    def forget_all(self) -> None:
        """Withdraws every block, over the next steps."""
        if self._tree.blocks:
            self._void.append(self._tree.blocks)
        self._tree = BlockTree()
        self._locations.forget_all()

    def take(self) -> tuple[list[Run], list[list[Hashable]]]:
        """What to announce, in order, and after that the hashes to withdraw from each tier."""
        limit = max(TOKENS_PER_STEP // self._size, 1)
        self._drop_void(limit)
        self._tree.update(self._locations.answers(limit), limit)
        runs: list[Run] = []
        ends: dict[tuple[int, Block | None], Run] = {}
        for block in self._tree.changed.pop(limit):
            before, block.announced = block.announced, block.tiers
            if block.announced and not before:  # after `start_over`, only this brings them up
                for child in block.children:
                    self._tree.changed.push(child)
            for tier in TIERS:
                if tier in block.announced and tier not in before:
                    self._announce(tier, block, runs, ends)
                elif tier in before and tier not in block.announced:
                    self._leaving.append((tier, block.hashes))
        return runs, self._withdraw()

    def start_over(self) -> list[list[Hashable]]:
        """The hashes to withdraw from each tier, which are all. `take` announces them again."""
        withdrawn = [list(holders) for holders in self._holders]
        self._holders, self._leaving = [Counter() for _ in TIERS], []
        for blocks in self._void:
            for block in blocks.values():
                block.announced = ()
        for block in self._tree.blocks.values():
            block.announced = ()
            if not block.parent:
                self._tree.changed.push(block)
        return withdrawn

    def close(self) -> None:
        self._locations.close()

    def _announce(self, tier: int, block: Block, runs: list[Run], ends: dict) -> None:
        """Adds a block to the run that `ends` in its parent, or else to a new one."""
        hashes, holders = block.hashes, self._holders[tier]
        known = sum(map(holders.__contains__, hashes))
        holders.update(hashes)
        if known == len(hashes):
            return
        run = None if known else ends.pop((tier, block.parent), None)
        if run is None:
            parent = hashes[known - 1] if known else block.parent and block.parent.hashes[-1]
            runs.append(run := Run(tier, parent, known, []))
        run.blocks.append(block)
        ends[tier, block] = run

    def _withdraw(self) -> list[list[Hashable]]:
        withdrawn: list[list[Hashable]] = [[] for _ in TIERS]
        for tier, hashes in self._leaving:
            holders = self._holders[tier]
            for name in hashes:
                if (count := holders.pop(name)) > 1:
                    holders[name] = count - 1
                else:
                    withdrawn[tier].append(name)
        self._leaving.clear()
        return withdrawn

    def _drop_void(self, count: int) -> None:
        """Withdraws some blocks of former trees, children first."""
        while self._void and (count := count - 1) >= 0:
            _, block = self._void[0].popitem(last=False)
            block.children.clear()
            self._leaving += [(tier, block.hashes) for tier in block.announced]
            if not self._void[0]:
                self._void.popleft()

    def _forget(self, top: Block) -> None:
        blocks = self._tree.remove(top)
        self._locations.forget([block.key for block in blocks])
        self._leaving += [(tier, block.hashes) for block in blocks for tier in block.announced]
