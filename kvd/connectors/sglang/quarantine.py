"""Keeps slots out of use that only a copy still touches: one that was given up, or flushed."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from kvd.connectors.sglang.agreement import Agreement
from kvd.connectors.sglang.copies import Blocks, Copy
from kvd.connectors.sglang.pools import Table


def allocators(tree: Any) -> dict[Table, Any]:
    """Each table's own allocator, which knows nothing of the others."""
    allocator = tree.token_to_kv_pool_allocator
    found: dict[Table, Any] = {"full": allocator}
    if tree.is_swa_enabled:
        found = {"full": allocator.full_attn_allocator, "window": allocator.swa_attn_allocator}
    if tree.is_mamba_enabled:
        found["state"] = allocator.state_slots
    return found


class Quarantine:
    def __init__(self, tree: Any, agreement: Agreement) -> None:
        self._allocators, self._agreement = allocators(tree), agreement
        self.copies: list[Copy] = []
        self._kept: dict[Table, torch.Tensor] = {}

    def add(self, copy: Copy, owned: Iterable[Blocks] = ()) -> None:
        """Takes over the `owned` slots, and frees at once those that no copy may touch."""
        self.copies.append(copy)
        self._agreement.ask(copy.ended, partial(self._end, copy))
        for table, _, slots in owned:
            self._kept[table] = torch.cat([self._kept.get(table, slots[:0]), slots])
        self._trim()

    def forget_slots(self) -> None:
        """A flush is about to free all slots."""
        self._kept = {}

    def retake_slots(self) -> None:
        """Right after a flush. SGLang's allocators cannot be asked for certain slots."""
        if self.copies:
            for table, allocator in self._allocators.items():
                self._kept[table] = allocator.alloc(allocator.available_size())
            self._trim()

    def _end(self, copy: Copy, _: int) -> None:
        self.copies.remove(copy)
        self._trim()

    def _trim(self) -> None:
        for table, kept in self._kept.items():
            touched = [b.slots for copy in self.copies for b in copy.blocks if b.table == table]
            is_touched = torch.isin(kept, torch.cat([kept[:0], *touched]))
            self._allocators[table].free(kept[~is_touched])
            self._kept[table] = kept[is_touched]
