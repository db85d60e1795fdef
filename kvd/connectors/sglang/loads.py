"""Brings waiting requests' prefixes into SGLang's tree, where it finds them as any others.

A request waits in the queue meanwhile, and never sees a slot of a load that has not succeeded.
"""

import enum
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from sglang.srt.mem_cache.radix_cache import RadixKey

import kvd
from kvd.connectors.common.leases import PULL_LIMIT
from kvd.connectors.sglang.agreement import Agreement
from kvd.connectors.sglang.copies import Copier, Copy
from kvd.connectors.sglang.lookups import Lookups
from kvd.connectors.sglang.slots import Slots, has_room, match
from kvd.geometry.key_chain import KeyChain

# Requests further back in the queue look up once SGLang first tries to run them.
EARLY_LOOKUPS = 32
# So often, a request waits one more step because room for its load seems to have come since.
RETRIES = 3


class Phase(enum.Enum):
    NEW = enum.auto()
    ASKING = enum.auto()
    FOUND = enum.auto()
    CRAMPED = enum.auto()  # there is no room to load, so SGLang may as well compute
    LOADING = enum.auto()
    DONE = enum.auto()


@dataclass(eq=False)
class Prefix:
    """What kvd knows of one request's tokens. It is the same on all ranks, but for the keys."""

    req: Any
    chain: KeyChain
    phase: Phase = Phase.NEW
    lease: int | None = None
    stored: int = 0  # leading blocks that the daemon has, or is being sent
    retries: int = 0
    is_wanted: bool = False  # SGLang has tried to run it
    is_local: bool = False  # the engine has all that the daemon could

    def key(self, tokens: int) -> Any:
        return RadixKey.from_req(self.req, self.req.full_untruncated_fill_ids[:tokens])


class Loads:
    def __init__(
        self, tree: Any, model: kvd.Model, agreement: Agreement, lookups: Lookups, copier: Copier
    ) -> None:
        self._tree, self._model, self._agreement = tree, model, agreement
        self._lookups, self._copier = lookups, copier
        self._found: dict[Prefix, None] = {}  # in the order in which SGLang would run them
        self._tried: list[Prefix] = []  # since the last step
        self._filling: set[tuple] = set()  # the first block of each load that may yet succeed
        self._unclaimed: dict[Prefix, Slots] = {}  # loaded, for requests that have yet to run
        self.in_flight = 0

    def arrive(self, prefix: Prefix) -> None:
        if len(self._lookups) < EARLY_LOOKUPS:
            self._look_up(prefix)

    def may_run(self, prefix: Prefix) -> bool:
        prefix.is_wanted = True
        self._tried.append(prefix)
        if prefix.phase is Phase.NEW:
            self._look_up(prefix)
        if prefix.phase is Phase.ASKING:
            return prefix.is_local
        if prefix.phase is Phase.CRAMPED and prefix.retries < RETRIES:
            tokens = prefix.stored * self._model.block_tokens
            if has_room(self._tree, self._model, tokens, 0, []):
                prefix.phase, prefix.retries = Phase.FOUND, prefix.retries + 1
        return prefix.phase in (Phase.CRAMPED, Phase.DONE)

    def end(self, prefix: Prefix) -> None:
        """The request has no more use for a load. One under way ends by itself."""
        prefix.phase = Phase.DONE
        self._found.pop(prefix, None)
        self._unclaimed.pop(prefix, None)
        if prefix.lease is not None:
            self._lookups.release(prefix.lease)
            prefix.lease = None

    def step(self) -> None:
        """Starts loads until one finds no room. If shorter ones passed it, it might never run."""
        self._found = {one: None for one in self._tried if one in self._found} | self._found
        self._tried.clear()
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
        prefix.is_local = match(self._tree, prefix.key(usable))[0] >= min(tokens, usable)
        prefix.lease = self._lookups.start(prefix.chain.keys(tokens), partial(self._take, prefix))

    def _take(self, prefix: Prefix, blocks: int) -> None:
        if prefix.phase is not Phase.ASKING:
            return
        prefix.stored = max(prefix.stored, blocks)
        if blocks and not prefix.req.kv.holds_kv:
            prefix.phase, self._found[prefix] = Phase.FOUND, None
        else:
            self.end(prefix)

    def _load(self, prefix: Prefix) -> bool:
        """False if there is no room for it."""
        req, size = prefix.req, self._model.block_tokens
        key = prefix.key(prefix.stored * size)
        held, node = match(self._tree, key)
        if held == len(key) or req.kv.holds_kv:
            self.end(prefix)
            return True
        keys = prefix.chain.keys(len(key))
        first = req.extra_key, keys[held // size]
        earlier = [slots for other, slots in self._unclaimed.items() if not other.req.kv.holds_kv]
        if first in self._filling:  # that load serves this request too
            prefix.phase = Phase.FOUND
        elif not (slots := Slots.take(self._tree, self._model, key, held, node, earlier)):
            # The requests of other loads go first, and then there may be room.
            prefix.phase = Phase.FOUND if self._filling or earlier else Phase.CRAMPED
            return False
        else:
            prefix.phase = Phase.LOADING
            del self._found[prefix]
            self._filling.add(first)
            self.in_flight += 1
            copy = self._copier.start("get", slots.blocks(keys))
            vote = partial(self._vote, copy, time.monotonic() + PULL_LIMIT)
            self._agreement.ask(vote, partial(self._finish, prefix, first, slots, copy))
        return True

    def _vote(self, copy: Copy, deadline: float) -> int | None:
        # A node's leader speaks for its other ranks too, so it asks even if its own copy is done.
        if self._lookups.is_stalled():
            return False
        worked = copy.outcome()
        return False if worked is None and time.monotonic() > deadline else worked

    def _finish(self, prefix: Prefix, first: tuple, slots: Slots, copy: Copy, worked: int) -> None:
        tree, handle = self._tree, prefix.req.cache_request_handle
        self._filling.remove(first)
        is_awaited = prefix.phase is Phase.LOADING
        self.end(prefix)
        if worked and is_awaited:
            self._unclaimed[prefix] = slots
            slots.publish(prefix.req.priority or 0)
            self.in_flight -= 1
            tree.prefetch_loaded_tokens_by_reqid[handle] = len(slots.key) - slots.held
            tree.prefetch_loaded_storage_start_by_reqid[handle] = slots.held
        else:
            prefix.stored = slots.start // self._model.block_tokens
            tree.unlock(slots.lock)
            # Another rank, or a daemon that wakes, may still write to these slots.
            self._agreement.ask(copy.ended, partial(self._free, slots))

    def _free(self, slots: Slots, _: int) -> None:
        slots.free()
        self.in_flight -= 1
