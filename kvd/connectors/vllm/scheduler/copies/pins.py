"""Keeps the engine from reusing pages that a copy may still touch."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any


class Pins:
    """References in vLLM's block pool.

    Unlike a delayed free at a request's end, they also outlast preemption, an abort and a sliding
    window, and no worker ever has to wait for a copy before it runs its next step.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._held: dict[Hashable, list[Any]] = {}
        self.count = 0
        # Half of the pages are always left to the requests that go on without the cache.
        self.cap = pool.num_gpu_blocks // 2

    def hold(self, owner: Hashable, block_ids: Iterable[int]) -> None:
        blocks = [self._pool.blocks[number] for number in dict.fromkeys(block_ids)]
        self._pool.touch(blocks)
        self._keep(owner, blocks)

    def borrow(self, owner: Hashable, count: int) -> list[int] | None:
        """Takes free pages to write into. None if there are too few."""
        if count > self._pool.get_num_free_blocks():
            return None
        blocks = self._pool.get_new_blocks(count) if count else []
        self._keep(owner, blocks)
        return [block.block_id for block in blocks]

    def release(self, owner: Hashable) -> None:
        blocks = self._held.pop(owner, [])
        self.count -= len(blocks)
        self._pool.free_blocks(reversed(blocks))  # as vLLM does: a prefix's end is evicted first

    def blocks(self) -> list[Any]:
        """The pages that are held, once for each reference."""
        return [block for held in self._held.values() for block in held]

    def would_free(self, owners: Iterable[Hashable]) -> bool:
        """Whether a page is held by these alone."""
        held = Counter(b.block_id for owner in owners for b in self._held[owner] if not b.is_null)
        return any(self._pool.blocks[number].ref_cnt == count for number, count in held.items())

    def _keep(self, owner: Hashable, blocks: list[Any]) -> None:
        self._held.setdefault(owner, []).extend(blocks)
        self.count += len(blocks)
