"""Keeps the engine from reusing pages that a copy may still touch."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any


class Pins:
    """References in vLLM's block pool.

    Unlike a delayed free at a request's end, they also outlast preemption, an abort and a sliding
    window, and no worker ever has to wait for a copy before it runs its next step.
    """

    def __init__(self, pool: Any, manager: Any = None) -> None:
        self._pool, self._manager = pool, manager
        self._held: dict[Hashable, list[Any]] = {}
        self._held_on_host: dict[Hashable, list[tuple[Any, list[Any]]]] = {}
        self.count = 0
        # Half of the pages are always left to the requests that go on without the cache.
        self.cap = pool.num_gpu_blocks // 2

    def hold(self, owner: Hashable, tables: Iterable[tuple[int, Iterable[int]]]) -> None:
        """Holds pages, given as a table's number and ids of its blocks."""
        by_pool: dict[Any, dict[int, None]] = {self._pool: {}}
        for table, ids in tables:
            by_pool.setdefault(self._pool_of(table), {}).update(dict.fromkeys(ids))
        for pool, ids in by_pool.items():
            blocks = [pool.blocks[number] for number in ids]
            pool.touch(blocks)
            self._keep(owner, pool, blocks)

    def borrow(self, owner: Hashable, table: int, count: int) -> list[int] | None:
        """Takes free pages to write into. None if there are too few."""
        pool = self._pool_of(table)
        if count > pool.get_num_free_blocks():
            return None
        blocks = pool.get_new_blocks(count) if count else []
        self._keep(owner, pool, blocks)
        return [block.block_id for block in blocks]

    def release(self, owner: Hashable) -> None:
        own = self._held.pop(owner, [])
        self.count -= len(own)
        for pool, blocks in (self._pool, own), *self._held_on_host.pop(owner, ()):
            pool.free_blocks(reversed(blocks))  # as vLLM does: a prefix's end is evicted first

    def blocks(self) -> list[Any]:
        """The pages that are held, once for each reference."""
        return [block for held in self._held.values() for block in held]

    def would_free(self, owners: Iterable[Hashable]) -> bool:
        """Whether a page is held by these alone."""
        held = Counter(b.block_id for owner in owners for b in self._held[owner] if not b.is_null)
        return any(self._pool.blocks[number].ref_cnt == count for number, count in held.items())

    def _pool_of(self, table: int) -> Any:
        """HiSparse's pages on the host have a pool of their own. Older versions show no manager."""
        if self._manager is None:
            return self._pool
        return self._manager.coordinator.single_type_managers[table].block_pool

    def _keep(self, owner: Hashable, pool: Any, blocks: list[Any]) -> None:
        if pool is self._pool:
            self._held.setdefault(owner, []).extend(blocks)
            self.count += len(blocks)
        else:
            self._held_on_host.setdefault(owner, []).append((pool, blocks))
