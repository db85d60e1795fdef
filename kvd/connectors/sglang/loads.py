"""Brings waiting requests' prefixes into SGLang's tree, where it finds them as any others.

A request waits in the queue meanwhile, and never sees a slot of a load that has not succeeded.
"""

import math
import time
from functools import partial
from typing import Any

import kvd
from kvd.connectors.sglang.fills import Fills
from kvd.connectors.sglang.lookups import Lookups
from kvd.connectors.sglang.prefix import Phase, Prefix
from kvd.connectors.sglang.slots import Slots, has_room, match
from kvd.connectors.sglang.tally import Tally
from kvd.connectors.sglang.turns import PATIENCE, Turns

# Requests further back in the queue look up once SGLang first tries to run them.
EARLY_LOOKUPS = 32
# So often, a request waits one more step because room for its load seems to have come since.
RETRIES = 3


class Loads:
    def __init__(
        self, tree: Any, model: kvd.Model, lookups: Lookups, fills: Fills, tally: Tally
    ) -> None:
        self._tree, self._model = tree, model
        self._lookups, self._fills, self._tally, self._turns = lookups, fills, tally, Turns()
        self._found: dict[Prefix, None] = {}  # in the order in which SGLang would run them
        self._tried: list[Prefix] = []  # since the last step
        self._filling: set[tuple] = set()  # the first block of each load that may yet succeed
        self._unclaimed: dict[Prefix, Slots] = {}  # loaded, for requests that have yet to run

    def arrive(self, prefix: Prefix) -> None:
        if len(self._lookups) < EARLY_LOOKUPS:
            self._look_up(prefix)

    def may_run(self, prefix: Prefix) -> bool:
        prefix.is_wanted = True
        self._tried.append(prefix)
        if prefix.phase is Phase.NEW:
            self._look_up(prefix)
        if prefix.phase in (Phase.ASKING, Phase.CROWDED):
            return prefix.local >= prefix.usable
        if prefix.phase is Phase.CRAMPED and prefix.retries < RETRIES:
            tokens = prefix.stored * self._model.block_tokens
            if has_room(self._tree, self._model, tokens, 0, []):
                prefix.phase, prefix.retries = Phase.FOUND, prefix.retries + 1
        return prefix.phase in (Phase.CRAMPED, Phase.DONE)

    def end(self, prefix: Prefix, loaded: int = 0, failed: bool = False) -> None:
        """The request has no more use for a load. One under way ends by itself."""
        if prefix.lease is not None and prefix.phase is not Phase.ASKING:
            self._tally.answered(prefix, self._lookups.answer(prefix.lease), loaded, failed)
        prefix.phase = Phase.DONE
        self._found.pop(prefix, None)
        self._unclaimed.pop(prefix, None)
        self._turns.ends(prefix)
        self._release(prefix)

    def forget_fills(self) -> None:
        self._filling.clear()

    def step(self) -> None:
        """Starts loads until one finds no room. If shorter ones passed it, it might never run."""
        self._found = {one: None for one in self._tried if one in self._found} | self._found
        self._tried.clear()
        if crowded := self._turns.next():
            self._look_up(crowded)
        for prefix in [prefix for prefix in self._found if prefix.is_wanted]:
            if not self._load(prefix):
                break

    def _look_up(self, prefix: Prefix) -> None:
        req, size = prefix.req, self._model.block_tokens
        length = len(req.full_untruncated_fill_ids)
        usable = req._compute_max_prefix_len(length)
        # SGLang computes the last token anyway, but plain rows serve up to any point in a block.
        is_plain = len(self._tree.components) == 1
        tokens = (length if is_plain and usable == length - 1 else usable) // size * size
        if not tokens:
            return self.end(prefix)
        prefix.phase = Phase.ASKING
        prefix.local, prefix.usable = match(self._tree, prefix.key(usable))[0], min(tokens, usable)
        # A request's patience runs from its first turn, however long the queue was before it.
        if not prefix.patient_until and prefix.is_wanted:
            prefix.patient_until = time.monotonic() + PATIENCE
        keys, until = prefix.chain.keys(tokens), prefix.patient_until or math.inf
        prefix.lease = self._lookups.start(keys, until, partial(self._take, prefix))
        self._turns.asks(prefix)

    def _release(self, prefix: Prefix) -> None:
        if prefix.lease is not None:
            self._lookups.release(prefix.lease)
            prefix.lease = None

    def _take(self, prefix: Prefix, blocks: int, is_crowded: bool) -> None:
        if prefix.phase is not Phase.ASKING:
            return
        if is_crowded and self._turns.waits(prefix):
            prefix.phase = Phase.CROWDED
            return self._release(prefix)
        prefix.phase, prefix.stored = Phase.FOUND, max(prefix.stored, blocks)
        if blocks and not prefix.req.kv.holds_kv:
            self._found[prefix] = None
        else:
            self.end(prefix)

    def _load(self, prefix: Prefix) -> bool:
        """False if there is no room for it."""
        req, size = prefix.req, self._model.block_tokens
        key = prefix.key(prefix.stored * size)
        held, node = match(self._tree, key)
        prefix.local = max(prefix.local, held) if held == len(key) else held
        if held == len(key) or req.kv.holds_kv:
            self.end(prefix)
            return True
        keys = prefix.chain.keys(len(key))
        first = req.extra_key, keys[held // size]
        earlier = [slots for other, slots in self._unclaimed.items() if not other.req.kv.holds_kv]
        if first in self._filling:  # that load serves this request too
            prefix.phase = Phase.FOUND
        elif self._fills.is_busy():
            # If no load is in flight, a stalled daemon has those slots.
            prefix.phase = Phase.FOUND if self._filling else Phase.CRAMPED
            return False
        elif not (slots := Slots.take(self._tree, self._model, key, held, node, earlier)):
            # The requests of other loads go first, and then there may be room.
            prefix.phase = Phase.FOUND if self._filling or earlier else Phase.CRAMPED
            return False
        else:
            prefix.phase = Phase.LOADING
            del self._found[prefix]
            self._filling.add(first)
            self._fills.start(slots, keys, partial(self._finish, prefix, first, slots))
        return True

    def _finish(self, prefix: Prefix, first: tuple, slots: Slots, worked: bool) -> bool:
        """Whether the tree has taken the slots."""
        tree, handle = self._tree, prefix.req.cache_request_handle
        self._filling.remove(first)
        is_used = worked and prefix.phase is Phase.LOADING
        self.end(prefix, len(slots.key), failed=not worked)
        if is_used:
            self._unclaimed[prefix] = slots
            slots.publish(prefix.req.priority or 0)
            tree.prefetch_loaded_tokens_by_reqid[handle] = len(slots.key) - slots.held
            tree.prefetch_loaded_storage_start_by_reqid[handle] = slots.held
        else:
            prefix.stored = slots.start // self._model.block_tokens
        return is_used
