"""Saves blocks as they enter SGLang's tree, whose locks keep them until every rank is done."""

import time
from collections import Counter
from functools import partial
from typing import Any

from sglang.srt.mem_cache.kv.plan import TREE_STATE

import kvd
from kvd.connectors.common.leases import PROBE_AFTER
from kvd.connectors.sglang.agreement import Agreement
from kvd.connectors.sglang.copies import Blocks, Copier, Copy
from kvd.connectors.sglang.lookups import Lookups
from kvd.connectors.sglang.prefix import Prefix
from kvd.connectors.sglang.slots import match, window_start

# No save starts while others hold this share of a pool, so a slow daemon cannot take it all.
HELD_SHARE = 0.5


class Saves:
    def __init__(
        self, tree: Any, model: kvd.Model, agreement: Agreement, lookups: Lookups, copier: Copier
    ) -> None:
        self._tree, self._model, self._agreement, self._copier = tree, model, agreement, copier
        allocator = tree.token_to_kv_pool_allocator
        self._sizes = {"full": allocator.size_full if tree.is_swa_enabled else allocator.size}
        if tree.is_swa_enabled:
            self._sizes["window"] = allocator.size_swa
        if tree.is_mamba_enabled:
            self._sizes["state"] = allocator.state_slots.size // 4  # a request needs several
        self._held: Counter[str] = Counter()
        self._lookups = lookups
        self._is_paused = False  # from giving up on the daemon until it is heard from
        self.in_flight: dict[Copy, tuple[list[Any], Counter[str]]] = {}  # locks, and their slots

    def window_floor(self, prefix: Prefix, tokens: int) -> int:
        """The first token whose window a save of so many tokens would like to find in the tree."""
        size = self._model.block_tokens
        return min(prefix.stored, window_start(self._model, tokens // size)) * size

    def start(self, prefix: Prefix) -> None:
        """Saves what the request has in the tree, and the daemon lacks."""
        tree, size, node = self._tree, self._model.block_tokens, prefix.req.last_node
        first, count = prefix.stored, prefix.req.kv.cache_protected_len // size
        is_full = any(held > HELD_SHARE * self._sizes[table] for table, held in self._held.items())
        if count <= first or is_full or self._is_paused:
            return
        slots = tree.path_device_indices(node)
        if len(slots) < count * size:
            return
        keys, locks = prefix.chain.keys(count * size), [tree.lock(node)]
        blocks = [Blocks("full", keys[first:], slots[first * size : count * size].clone())]
        held = Counter(full=len(slots))  # a lock keeps the whole path
        if tree.is_swa_enabled:
            start = self._lock_windows(prefix, count, locks)
            to_window = tree.token_to_kv_pool_allocator.translate_loc_from_full_to_swa
            blocks.append(
                Blocks("window", keys[start:], to_window(slots[start * size : count * size]))
            )
            held["window"] = max(len(blocks[-1].slots), min(tree.sliding_window_size, len(slots)))
        if tree.is_mamba_enabled:
            state = tree.tree_core.get_component_device_value(node, tree.slot_id(TREE_STATE))
            if state is not None and len(slots) == count * size:
                blocks.append(Blocks("state", keys[-1:], state.clone()))
            held["state"] = 1
        prefix.stored = count
        self._held += held
        copy = self._copier.start("put", blocks)
        self.in_flight[copy] = locks, held
        vote = partial(self._vote, copy, time.monotonic() + PROBE_AFTER)
        self._agreement.ask(vote, partial(self._finish, copy))

    def orphan(self) -> list[Copy]:
        """The tree and its locks are about to go. Returns the copies that go on without them."""
        copies = list(self.in_flight)
        self.in_flight.clear()
        self._held.clear()
        return copies

    def _lock_windows(self, prefix: Prefix, count: int, locks: list[Any]) -> int:
        """Locks the window rows before block `count`, and returns the first block that has all.

        A lock covers one window, and a match tells whether the tree still has that.
        """
        tree, size, page = self._tree, self._model.block_tokens, self._tree.page_size
        window, floor = tree.sliding_window_size, self.window_floor(prefix, count * size)
        stride = -(-window // page) * page  # the tree's nodes hold whole pages
        floor = max(floor, count * size - int(HELD_SHARE * self._sizes["window"]))
        covered = count * size
        while covered > floor:
            end = min(max(covered, -(-floor // page) * page + stride), count * size)
            found, node = match(tree, prefix.key(end))
            if found < end:
                break
            locks.append(tree.lock(node))
            if end - stride >= covered:
                break
            covered = max(end - stride, 0)
        return -(-covered // size)

    def _vote(self, copy: Copy, slow_from: float) -> int | None:
        is_stalled = time.monotonic() > slow_from and self._lookups.is_stalled()
        return 0 if is_stalled else copy.ended()

    def _finish(self, copy: Copy, has_ended: int) -> None:
        if not has_ended:
            self._copier.abandon(copy)
            self._agreement.ask(copy.ended, partial(self._finish, copy))
            if not self._is_paused:
                self._is_paused = True
                self._agreement.ask(self._copier.is_free, self._resume)
        elif copy in self.in_flight:
            locks, held = self.in_flight.pop(copy)
            for lock in locks:
                self._tree.unlock(lock)
            self._held -= held

    def _resume(self, _: int) -> None:
        self._is_paused = False
