"""The scheduler's half: it follows each request from its lookup to its last save.

Nothing here waits for a daemon or a copy. A request whose answer is not in is asked for again.
"""

import time
from collections import Counter
from typing import Any

from kvd.connectors.vllm import handoff, tables
from kvd.connectors.vllm.keys import Keys
from kvd.connectors.vllm.messages import Copy, Load, Plan, Report, Step
from kvd.connectors.vllm.nodes import Nodes
from kvd.connectors.vllm.pins import Pins
from kvd.connectors.vllm.releases import reads_external_kv
from kvd.connectors.vllm.saves import Saves
from kvd.connectors.vllm.settings import Settings
from kvd.connectors.vllm.tracked import Tracked

# A hit is leased while its request waits, so a long queue must not be looked up all at once.
LOOKUPS_AHEAD = 64


class Scheduler:
    def __init__(
        self, config: Any, kv_cache_config: Any, settings: Settings, plan: Plan, pool: Any
    ) -> None:
        self._kv_cache_config, self._plan = kv_cache_config, plan
        self._role = config.kv_transfer_config.kv_role
        self._size = plan.model.block_tokens
        self._name = f"{plan.model.name}/{self._size}"
        self._has_state = any(table.state for table in plan.tables.values())
        # A state is saved only where vLLM keeps snapshots, and the rest is of no use without it.
        self._reuses = config.cache_config.enable_prefix_caching or not self._has_state
        self.counts: Counter[str] = Counter()
        self.keys = self._keys = Keys(config, plan.model)
        self._nodes = Nodes(settings, plan)
        self._pins = Pins(pool)
        ranks = config.parallel_config.world_size
        self._saves = Saves(plan, self._pins, ranks, settings.timeout, self.counts)
        self._step = Step(plan)
        self._tracked: dict[str, Tracked] = {}
        self._ahead: set[Tracked] = set()  # looked up, and not yet admitted
        self._behind: set[Tracked] = set()  # waiting for room among those
        self._loading: dict[str, Tracked] = {}

    @property
    def busy(self) -> bool:
        """Whether the engine must keep stepping, though it may have no requests."""
        return bool(self._step.plan or self._saves.open or self._nodes.outbox)

    def add(self, request: Any) -> None:
        if not (chain := self._keys.chain(request)):
            return
        tracked = self._tracked[request.request_id] = Tracked(request, chain)
        tracked.may_load = reads_external_kv(request)
        tokens = max(request.num_prompt_tokens - max(self._keys.lookahead, 1), 0)
        if self._role == "kv_consumer":
            tracked.received = handoff.received(request, self._name, self._keys.reset_at)
            tracked.handoff_tokens = tokens if tracked.received else 0
        elif self._role == "kv_both":
            tracked.may_load &= not handoff.wants_remote_prefill(request)  # a sibling brings it
        elif handoff.wants_remote_decode(request) and tokens and tracked.may_load:
            tracked.handoff_tokens, tracked.promised_keys = tokens, chain.keys(tokens)
            if self._has_state:
                handoff.stop_short(request, tokens, self._kv_cache_config, self._keys.lookahead)
        # A newcomer must not take the turn of an older request, but a ticket does not last.
        if tracked.received or (not self._behind and len(self._ahead) < LOOKUPS_AHEAD):
            self._look_up(tracked)
        else:
            self._behind.add(tracked)

    def match(self, request: Any, local: int) -> int | None:
        """The tokens that can be loaded after the engine's own, or None if it is not known yet."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return 0
        if tracked.blocks is not None:  # it was preempted, or its load failed
            self._end_lookup(tracked)
            tracked.blocks, tracked.has_run = None, False
            self._look_up(tracked)
        if tracked not in self._ahead:
            if len(self._ahead) >= LOOKUPS_AHEAD:
                return None
            self._look_up(tracked)
        self._nodes.collect()
        lookup = tracked.lookup
        if tracked.promise and not tracked.promise.answered:
            return None
        if lookup and not lookup.answered and local < tracked.lookup_tokens:
            return None
        if lookup and lookup.order.tickets and lookup.answered and not lookup.count:
            # The ticket is spent or its source is gone, yet the blocks may be in a cache.
            self._nodes.release(lookup)
            tracked.lookup = self._nodes.ask("find", list(lookup.order.keys))
            return None
        hit = min(lookup.count * self._size, tracked.lookup_tokens) if lookup else 0
        usable = local < hit < request.num_tokens and not self._nodes.stalled
        tracked.local, tracked.hit = local, hit if usable else local
        return tracked.hit - local

    def admit(self, request: Any, blocks: Any, external: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return
        first_time = tracked.blocks is None  # vLLM calls again after a load
        tracked.blocks = blocks
        if not first_time:
            return
        self._ahead.discard(tracked)
        lookup = tracked.lookup
        tracked.may_save = not self._nodes.stalled and (lookup is None or lookup.reached_all)
        if lookup and not (tracked.received and tracked.received.epoch != self._keys.epoch):
            tracked.saved = min(lookup.count, tracked.lookup_tokens // self._size)
        self.counts["lookups"] += lookup is not None
        tracked.received = None
        if external:
            self.counts["hits"] += 1
            self._loading[request.request_id] = tracked
            filled = blocks.blocks[0][tracked.local // self._plan.tables[0].span :]
            self._step.loads[request.request_id] = Load(
                self._plan_load(tracked, external), [block.block_id for block in filled]
            )
        else:
            tracked.hit = tracked.local
            self._end_lookup(tracked)

    def next_step(self, output: Any, blocks_of: Any) -> Step:
        self._nodes.collect()
        block_state = getattr(output, "kv_connector_block_state", None)
        offers = block_state.boundary_state_offloads if block_state else {}
        for request_id in output.num_scheduled_tokens | offers:
            tracked = self._tracked.get(request_id)
            if (
                tracked
                and tracked.may_save
                and self._keys.may_save(tracked.request)
                and (self._reuses or tracked.promise)
            ):
                scheduled = output.num_scheduled_tokens.get(request_id, 0)
                states = offers.get(request_id, [])
                if copies := self._saves.plan(tracked, scheduled, states, blocks_of):
                    self._step.saves[self._saves.start(tracked, copies)] = copies
        step, self._step = self._step, Step()
        step.orders, self._nodes.outbox = self._nodes.outbox, []
        return step

    def update(self, report: Report | None, loaded: set[str], failed: set[str]) -> None:
        self._nodes.collect(report.answers if report else ())
        for number, succeeded in report.saves if report else ():
            if tracked := self._saves.answer(number, succeeded):
                self._settle(tracked)
        for request_id in loaded & self._loading.keys():
            tracked = self._loading.pop(request_id)
            self._pins.release(request_id)
            self._end_lookup(tracked)
            # Older releases have no `failed`, and wind the request back instead.
            if request_id in failed or tracked.request.num_computed_tokens < tracked.hit:
                tracked.may_load, tracked.saved = False, 0
                self.counts["failed_loads"] += 1
            else:
                self.counts["loads"] += 1
                self.counts["loaded_tokens"] += tracked.hit - tracked.local

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns decode's parameters. The engine may free the pages: saves hold their own."""
        offered = None
        if tracked := self._tracked.pop(request.request_id, None):
            self._ahead.discard(tracked)
            self._behind.discard(tracked)
            if request.request_id not in self._loading:
                self._end_lookup(tracked)
            if tracked.promise and tracked.promise.tickets and not tracked.promised_keys:
                tickets = tracked.promise.tickets
                offered = handoff.Handoff(tickets, self._name, self._keys.epoch, tracked.began)
            if not offered or request.status.name == "FINISHED_ABORTED":
                offered = None
                self._withdraw(tracked)
            self._settle(tracked)
        if self._role == "kv_producer" and handoff.wants_remote_decode(request):
            return handoff.params_for_decode(offered)
        return None

    def reset(self) -> bool:
        """Requests that are under way mix two sets of weights, so they save nothing more."""
        self._keys.reset()
        self._ahead.clear()
        self._behind.clear()
        for request_id, tracked in list(self._tracked.items()):
            self._withdraw(tracked)
            if request_id not in self._loading:
                self._end_lookup(tracked)
            tracked.may_save, tracked.saved = False, 0
            tracked.received, tracked.promised_keys = None, []
            if chain := self._keys.chain(tracked.request):
                tracked.chain = chain
            else:
                del self._tracked[request_id]
        return not self._loading

    def close(self) -> None:
        self._nodes.close()

    def _look_up(self, tracked: Tracked) -> None:
        request, received = tracked.request, tracked.received
        self._behind.discard(tracked)
        self._ahead.add(tracked)
        if tracked.promised_keys and not tracked.promise:
            tracked.began = time.time()
            tracked.promise = self._nodes.ask("promise", tracked.promised_keys)
        tokens = (request.num_tokens - max(self._keys.lookahead, 1)) // self._size * self._size
        chain = tracked.chain
        if received:
            tokens = tracked.handoff_tokens
            chain = self._keys.chain(request, received.epoch) or chain
        if tokens > 0 and tracked.may_load and (self._reuses or received):
            tickets = received.tickets if received else ()
            tracked.lookup = self._nodes.ask("find", chain.keys(tokens), tickets)
            tracked.lookup_tokens = tokens

    def _end_lookup(self, tracked: Tracked) -> None:
        if tracked.lookup:
            self._nodes.release(tracked.lookup)
            tracked.lookup = None

    def _plan_load(self, tracked: Tracked, external: int) -> list[Copy]:
        # The scheduler may take less than it was offered, and no key ends there.
        if tracked.lookup is None or tracked.local + external != tracked.hit:
            return []
        keys = list(tracked.lookup.order.keys[: tables.ceil_div(tracked.hit, self._size)])
        copies = tables.loads(self._plan, tracked.blocks.blocks, keys, tracked.local, tracked.hit)
        wanted = sum(copy.blocks.count(tables.SPARE) for copy in copies)
        spares = self._pins.borrow(tracked.request.request_id, wanted)
        if spares is None:
            return []
        for copy in copies:
            copy.blocks[:] = [spares.pop() if b == tables.SPARE else b for b in copy.blocks]
        return copies

    def _withdraw(self, tracked: Tracked) -> None:
        if tracked.promise:
            self._nodes.release(tracked.promise)
            tracked.promise = None

    def _settle(self, tracked: Tracked) -> None:
        if tracked.promise and tracked.request.is_finished() and not tracked.open_saves:
            self._nodes.settle(tracked.promise)
            tracked.promise = None
