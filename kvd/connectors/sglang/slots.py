"""The slots that a load fills. They are nobody's until every rank has filled them."""

from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.kv.plan import TREE_WINDOW

import kvd
from kvd.connectors.sglang.copies import Blocks

# A load leaves room for each running request to decode this many tokens, and for its states.
SPARE_TOKENS = 64
SPARE_STATES = 4


def match(tree: Any, key: Any) -> tuple[int, Any]:
    """How many tokens of `key` the tree can resume after, and the node at which they end."""
    found = tree.match_prefix(MatchPrefixParams(key=key))
    return found.device_prefix_len, found.last_device_node


def window_start(model: kvd.Model, count: int) -> int:
    """The first block whose sliding window is needed to resume after `count`."""
    sliding = (name for name, group in model.groups.items() if group.window)
    return min((model.needed(count, name).start for name in sliding), default=count)


class Slots(NamedTuple):
    """Slots for the tokens of `key` from `start`. `lock` keeps the tree's, up to `held`."""

    tree: Any
    key: Any
    lock: Any
    held: int
    start: int
    full: torch.Tensor
    window_from: int  # the first token that has a window slot
    window: torch.Tensor | None
    state: torch.Tensor | None

    @classmethod
    def take(
        cls, tree: Any, model: kvd.Model, key: Any, held: int, node: Any, earlier: list["Slots"]
    ) -> "Slots | None":
        """None if the engine has no room to spare. No lock keeps `earlier` loads, so this must."""
        allocator = tree.token_to_kv_pool_allocator
        start, window_from = _starts(model, len(key), held)
        tokens, window_tokens = len(key) - start, len(key) - window_from
        lock = tree.lock(node)
        if fits := has_room(tree, model, len(key), held, earlier):
            windows = {name: window_tokens for name, _ in tree.window_sub_pools()}
            states = int(tree.is_mamba_enabled)
            tree.evict_for_alloc(
                KVDemand(full_tokens=tokens, window_tokens=windows, state_slots=states)
            )
        if not fits or _is_short(tree, tokens, window_tokens, states):
            tree.unlock(lock)
            return None
        window = state = None
        if tree.is_swa_enabled:
            full = allocator.full_attn_allocator.alloc(tokens)
            window = allocator.swa_attn_allocator.alloc(window_tokens)
        else:
            full = allocator.alloc(tokens)
        if tree.is_mamba_enabled:
            state = allocator.state_slots.alloc(1)
        return cls(tree, key, lock, held, start, full, window_from, window, state)

    def rounds(self, keys: list[bytes], most: int) -> list[list[Blocks]]:
        """The copies that fill them: `most` blocks in each, and windows and state in the last."""
        size = len(self.key) // len(keys)
        own = keys[self.start // size :]
        rounds = [
            [Blocks("full", own[at : at + most], self.full[at * size : (at + most) * size])]
            for at in range(0, len(own), most)
        ]
        if self.window is not None:
            rounds[-1].append(Blocks("window", keys[self.window_from // size :], self.window))
        if self.state is not None:
            rounds[-1].append(Blocks("state", keys[-1:], self.state))
        return rounds

    def publish(self, priority: int) -> None:
        """Gives the slots to the tree, which frees those that it has gained meanwhile."""
        tree = self.tree
        if self.window is not None:
            windowed = self.full[-len(self.window) :]
            tree.token_to_kv_pool_allocator.set_full_to_swa_mapping(windowed, self.window)
        self._free_tokens(self.held)
        own = tree.path_device_indices(self.lock.node)[: self.held]
        params = InsertParams(
            key=self.key,
            value=torch.cat([own, self.full[self.held - self.start :].to(torch.int64)]),
            mamba_value=self.state,
            prev_prefix_len=self.held,
            inserted_len=len(self.key),  # the request's own insert counts the hit
            priority=priority,
        )
        if self.window is not None:
            params.set_evicted_seqlen(tree.slot_id(TREE_WINDOW), self.window_from)
        if tree.insert(params).mamba_exist and self.state is not None:
            tree.token_to_kv_pool_allocator.state_slots.free(self.state)
        tree.unlock(self.lock)

    def _free_tokens(self, end: int) -> None:
        allocator, slots = self.tree.token_to_kv_pool_allocator, self.full[: end - self.start]
        if self.window is not None:
            allocator.free_full(slots[: self.window_from - self.start])
            slots = slots[self.window_from - self.start :]
        allocator.free(slots)


def has_room(tree: Any, model: kvd.Model, end: int, held: int, earlier: list[Slots]) -> bool:
    """Whether eviction could make room for a load, and leave enough for others."""
    start, window_from = _starts(model, end, held)
    rows = tree.req_to_token_pool
    spare = (rows.size - rows.available_size()) * max(SPARE_TOKENS, tree.page_size)
    tokens = end - start + spare + sum(len(slots.key) for slots in earlier)
    window = end - window_from + spare + sum(len(one.key) - one.window_from for one in earlier)
    states = 1 + SPARE_STATES + len(earlier)
    return not _is_short(
        tree,
        tokens - tree.full_evictable_size(),
        window - sum(tree.window_evictable_size(name) for name, _ in tree.window_sub_pools()),
        states - tree.mamba_evictable_size() if tree.is_mamba_enabled else 0,
    )


def _starts(model: kvd.Model, end: int, held: int) -> tuple[int, int]:
    """The first token that a load brings, and the first whose window it brings."""
    size = model.block_tokens
    start = held // size * size
    return start, max(window_start(model, end // size) * size, start)


def _is_short(tree: Any, tokens: int, window: int, states: int) -> bool:
    allocator = tree.token_to_kv_pool_allocator
    return (
        allocator.owner_available_size() < tokens
        or any(allocator.window_available_size(w) < window for w, _ in tree.window_sub_pools())
        or (states > 0 and allocator.state_slots.available_size() < states)
    )
