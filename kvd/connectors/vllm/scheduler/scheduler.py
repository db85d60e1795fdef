"""The scheduler's half: it follows each request from its lookup to its last save.

Nothing here waits for a daemon or a copy. A request whose answer is not in is asked for again.
"""

import time
from collections import Counter
from typing import Any

from kvd.connectors.common.leases import PULL_LIMIT
from kvd.connectors.vllm import handoff_params
from kvd.connectors.vllm.compat import reads_external_kv
from kvd.connectors.vllm.keys.keys import Keys
from kvd.connectors.vllm.messages import Plan, Report, Step
from kvd.connectors.vllm.scheduler.fanout import Nodes
from kvd.connectors.vllm.scheduler.loads import Loads
from kvd.connectors.vllm.scheduler.lookup_queue import Turns
from kvd.connectors.vllm.scheduler.pins import Pins
from kvd.connectors.vllm.scheduler.request_state import Tracked
from kvd.connectors.vllm.scheduler.resets import allow_resets
from kvd.connectors.vllm.scheduler.saves import Saves
from kvd.connectors.vllm.scheduler.verify import Verifier
from kvd.connectors.vllm.settings import Settings

# The answer to a request that ends in one of these ways carries no ticket.
UNANSWERED = {"FINISHED_ABORTED", "FINISHED_ERROR", "FINISHED_IGNORED"}


class Scheduler:
    def __init__(
        self,
        config: Any,
        kv_cache_config: Any,
        settings: Settings,
        plan: Plan,
        pool: Any,
        manager: Any = None,
        alone: bool = True,
    ) -> None:
        self._kv_cache_config, self._manager = kv_cache_config, manager
        self._size = plan.model.block_tokens
        self._name = f"{plan.model.name}/{self._size}"
        self._has_state = any(table.state for table in plan.tables.values())
        self._engine_caches = config.cache_config.enable_prefix_caching
        # A state is saved only where vLLM keeps snapshots, and the rest is of no use without it.
        self._reuses = self._engine_caches or not self._has_state
        self._seats = _seats(config.scheduler_config)
        self._patience = max(settings.timeout, PULL_LIMIT)
        self.counts: Counter[str] = Counter()
        self.keys = Keys(config, plan.model)
        self._role = handoff_params.Role(
            config.kv_transfer_config.kv_role, alone, self._name, self.counts
        )
        self._nodes = Nodes(settings, plan)
        pins = Pins(pool)
        ranks = config.parallel_config.world_size
        self._saves = Saves(plan, pins, ranks, settings.timeout, self.counts)
        self._loads = Loads(plan, pins, self.counts)
        self._verifier = Verifier(settings.verify, plan, pins, ranks, self.counts)
        allow_resets(pool, manager, pins, self._loads)
        self._turns = Turns()
        self._step = Step(plan)
        self._tracked: dict[str, Tracked] = {}
        self._seated: set[Tracked] = set()  # running, or parked for a load

    @property
    def busy(self) -> bool:
        """Whether the engine must keep stepping. A pause and a shutdown wait for this."""
        copying = self._saves.open or self._loads.open or self._verifier.open
        return bool(self._step.plan or self._nodes.outbox or (copying and not self._is_stuck()))

    @property
    def will_free_pages(self) -> bool:
        return self._saves.will_free_pages

    def add(self, request: Any) -> None:
        tokens = max(request.num_prompt_tokens - max(self.keys.lookahead, 1), 0)
        chain = self.keys.chain(request)
        may_load = reads_external_kv(request)
        # vLLM tells of a request that it has refused by adding one of one token, and aborting it.
        received = self._role.takes(request, self.keys.reset_at) if tokens else None
        gives = tokens and self._role.gives(request)
        self._role.check_giving(request)
        if (received or gives) and not (chain and may_load):
            self._role.miss(request, "it bypasses kvd, or must compute its whole prompt")
            received, gives = None, False
        if not received:
            self._nodes.end(handoff_params.tickets(request))
        if not chain:
            return
        tracked = self._tracked[request.request_id] = Tracked(request, chain, may_load=may_load)
        if received:
            tracked.received, tracked.handoff_tokens = received, tokens
        elif self._role.defers and handoff_params.wants_remote_prefill(request):
            tracked.may_load = False
        if gives:
            tracked.handoff_tokens, tracked.promised_keys = tokens, chain.keys(tokens)
            if self._has_state:
                handoff_params.stop_short(
                    request, tokens, self._kv_cache_config, self.keys.lookahead
                )
        if received or self._turns.arrive(tracked):
            self._look_up(tracked)

    def may_load(self, request: Any) -> bool:
        tracked = self._tracked.get(request.request_id)
        return tracked is not None and self._loadable(tracked) > 0

    def match(self, request: Any, local: int) -> int | None:
        """The tokens that can be loaded after the engine's own, or None if it is not known yet."""
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return 0
        if tracked.blocks is not None:  # it was preempted, or its load failed
            self._start_over(tracked)
        if not tracked.looked_up:
            if not self._turns.may_jump and (tracked.promised_keys or self._loadable(tracked)):
                return None
            self._look_up(tracked)
        tracked.local = tracked.hit = local
        if not self._is_answered(tracked):
            self._turns.pass_over(tracked)
            return None
        if not (lookup := tracked.lookup) or self._nodes.stalled:
            return 0
        hit = min(lookup.count * self._size, tracked.lookup_tokens)
        is_hit = local < hit < request.num_tokens
        keys, index = lookup.order.keys, local // self._size
        if is_hit and not tracked.received and self._verifier.takes(request, keys, local, hit):
            return 0
        may_follow = self._engine_caches and index < len(keys)
        follows = may_follow and self._loads.follow(tracked, keys[index])
        if follows or (is_hit and not self._has_seat()):
            if self._is_stuck():
                return 0
            self._turns.pass_over(tracked)
            return None
        tracked.hit = hit if is_hit else local
        return tracked.hit - local

    def admit(self, request: Any, blocks: Any, external: int) -> None:
        tracked = self._tracked.get(request.request_id)
        if tracked is None:
            return
        first_time = tracked.blocks is None  # vLLM calls again after a load
        tracked.blocks = blocks
        self._loads.admit(tracked)
        if not first_time:
            return
        self._turns.leave(tracked)
        self._seated.add(tracked)
        lookup = tracked.lookup
        tracked.may_save = not self._nodes.stalled and (lookup is None or lookup.reached_all)
        if lookup and not (tracked.received and tracked.received.epoch != self.keys.epoch):
            tracked.saved = min(lookup.count, tracked.lookup_tokens // self._size)
        self.counts["lookups"] += lookup is not None
        tracked.received = None
        if external:
            self._step.loads[request.request_id] = self._loads.start(tracked, external)
        else:
            tracked.hit = tracked.local
            self._end_lookup(tracked)

    def next_step(self, output: Any) -> Step:
        self._nodes.collect()
        # Asked now, a preempted request has its answer in time to keep its place in the queue.
        for request_id in output.preempted_req_ids or ():
            tracked = self._tracked.get(request_id)
            if tracked in self._seated and tracked.request.status.name == "PREEMPTED":
                self._start_over(tracked)
        for tracked in self._turns.due():
            self._look_up(tracked)
        blocks_of = self._manager and self._manager.get_blocks
        block_state = getattr(output, "kv_connector_block_state", None)
        offers = block_state.boundary_state_offloads if block_state else {}
        for request_id in output.num_scheduled_tokens | offers:
            tracked = self._tracked.get(request_id)
            if tracked and self._may_save(tracked):
                scheduled = output.num_scheduled_tokens.get(request_id, 0)
                states = offers.get(request_id, [])
                if copies := self._saves.plan(tracked, scheduled, states, blocks_of):
                    self._step.saves[self._saves.start(tracked, copies)] = copies
                if not tracked.borrows_kv:
                    self._step.checks += self._verifier.plan(
                        tracked.request, scheduled, blocks_of, tracked.blocks
                    )
        step, self._step = self._step, Step()
        step.lease_calls, self._nodes.outbox = self._nodes.outbox, []
        return step

    def update(self, report: Report | None, loaded: set[str], failed: set[str]) -> None:
        self._nodes.collect(report.answers if report else ())
        self._verifier.update(report.verdicts if report else ())
        for number, succeeded in report.saves if report else ():
            if tracked := self._saves.answer(number, succeeded):
                self._settle(tracked)
        for request_id in loaded & self._loads.open.keys():
            self._end_lookup(self._loads.end(request_id, request_id in failed))

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns decode's parameters. The engine may free the pages: saves hold their own."""
        offered = None
        if tracked := self._tracked.get(request.request_id):
            self._forget(tracked)
            answered = request.status.name not in UNANSWERED
            promise = tracked.promise
            if answered and promise and promise.tickets and not tracked.promised_keys:
                offered = handoff_params.Handoff(
                    promise.tickets, self._name, self.keys.epoch, tracked.began
                )
            else:
                self._withdraw(tracked)
            if answered and tracked.handoff_tokens and self._role.gives(request) and not offered:
                why = "the daemon is absent, stalled or full, or the cache was reset meanwhile"
                self._role.miss(request, why)
            self._settle(tracked)
        return handoff_params.params_for_decode(offered) if self._role.gives(request) else None

    def reset(self) -> bool:
        """Requests that are under way mix two sets of weights, so they save nothing more."""
        self.keys.reset()
        self._turns = Turns()
        for tracked in list(self._tracked.values()):
            request = tracked.request
            self._verifier.forget(request.request_id)
            self._withdraw(tracked)
            if request.request_id not in self._loads.open:
                self._end_lookup(tracked)
            if tracked.received:
                self._role.miss(request, "this engine's cache was reset while it waited")
            tracked.may_save, tracked.saved = False, 0
            tracked.received, tracked.promised_keys, tracked.looked_up = None, [], False
            if not (chain := self.keys.chain(request)):
                self._forget(tracked)
                continue
            tracked.chain = chain
            if not request.num_computed_tokens and tracked.may_load and self._role.gives(request):
                tracked.promised_keys = chain.keys(tracked.handoff_tokens)  # all is still to come
            if tracked.blocks is None and self._turns.arrive(tracked):
                self._look_up(tracked)
        return not self._loads.parked

    def close(self) -> None:
        for tracked in self._tracked.values():
            self._withdraw(tracked)
        self._nodes.close()

    def _loadable(self, tracked: Tracked) -> int:
        """The tokens that a lookup would ask for."""
        if not tracked.may_load or not (self._reuses or tracked.received):
            return 0
        if tracked.received:
            return tracked.handoff_tokens
        tokens = max(tracked.request.num_tokens - max(self.keys.lookahead, 1), 0)
        return tokens // self._size * self._size

    def _look_up(self, tracked: Tracked) -> None:
        self._turns.take(tracked)
        tracked.looked_up = True
        if tracked.promised_keys and not tracked.promise:
            tracked.began = time.time()
            tracked.promise = self._nodes.ask("promise", tracked.promised_keys)
        if tokens := self._loadable(tracked):
            chain, tickets = tracked.chain, []
            if received := tracked.received:
                chain = self.keys.chain(tracked.request, received.epoch) or chain
                tickets = received.tickets
            tracked.lookup = self._nodes.ask("lookup", chain.keys(tokens), tickets)
            tracked.lookup_tokens = tokens

    def _start_over(self, tracked: Tracked) -> None:
        self._seated.discard(tracked)
        self._end_lookup(tracked)
        tracked.blocks, tracked.has_run, tracked.followed_at = None, False, None
        self._look_up(tracked)

    def _is_answered(self, tracked: Tracked) -> bool:
        self._nodes.collect()
        lookup = tracked.lookup
        if tracked.promise and not tracked.promise.answered:
            return False
        if lookup and lookup.order.tickets and lookup.answered and not lookup.count:
            # The ticket is spent or its source is gone, yet the blocks may be in a cache.
            self._role.miss(tracked.request, "its ticket could not be pulled")
            self._nodes.release(lookup)
            lookup = tracked.lookup = self._nodes.ask("lookup", list(lookup.order.keys))
        return not lookup or lookup.answered or tracked.local >= tracked.lookup_tokens

    def _has_seat(self) -> bool:
        """Whether a load may take its pages now.

        While one seat is free, vLLM starts every load in its queue, and later preempts running
        requests for those pages. And a voided request goes first, so it needs them first.
        """
        is_full = self._seats is not None and len(self._seated) >= self._seats
        return not (is_full and self._loads.parked) and not self._loads.voided

    def _is_stuck(self) -> bool:
        """Whether to give up waiting for copies. Their age alone tells of another node's stall."""
        if max(self._saves.age, self._loads.age, self._verifier.age) > self._patience:
            return True
        self._nodes.probe()
        return self._nodes.stalled

    def _may_save(self, tracked: Tracked) -> bool:
        is_useful = bool(self._reuses or tracked.promise)
        return tracked.may_save and is_useful and self.keys.may_save(tracked.request)

    def _forget(self, tracked: Tracked) -> None:
        del self._tracked[tracked.request.request_id]
        self._verifier.forget(tracked.request.request_id)
        self._turns.leave(tracked)
        self._seated.discard(tracked)
        self._loads.finish(tracked)
        if tracked.request.request_id not in self._loads.open:
            self._end_lookup(tracked)

    def _end_lookup(self, tracked: Tracked) -> None:
        if tracked.lookup:
            self._nodes.release(tracked.lookup)
            tracked.lookup = None

    def _withdraw(self, tracked: Tracked) -> None:
        if tracked.promise:
            self._nodes.release(tracked.promise)
            tracked.promise = None

    def _settle(self, tracked: Tracked) -> None:
        if tracked.promise and tracked.request.is_finished() and not tracked.open_saves:
            self._nodes.settle(tracked.promise)
            tracked.promise = None


def _seats(config: Any) -> int | None:
    """How many requests may run at once, or None if the user has a limit for loads instead."""
    if getattr(config, "max_num_inflight_kv_loads", None):
        return None
    return getattr(config, "max_num_active_seqs", None) or config.max_num_seqs
