"""The scheduler's half: it takes each request through the phases of `phases.py`.

Nothing here waits for a daemon or a copy. A request whose answer is not in is asked for again.
"""

from collections import Counter
from typing import Any

from kvd.connectors.common.hints import Hints
from kvd.connectors.common.logs import log
from kvd.connectors.vllm import compat
from kvd.connectors.vllm.keys import carried_media
from kvd.connectors.vllm.keys.keys import Keys
from kvd.connectors.vllm.keys.provenance import Provenance
from kvd.connectors.vllm.keys.updates import WeightUpdates
from kvd.connectors.vllm.messages import Plan, Report, Step
from kvd.connectors.vllm.scheduler.copies.block_tables import back_whole_keys
from kvd.connectors.vllm.scheduler.copies.loads import Loads
from kvd.connectors.vllm.scheduler.copies.pins import Pins
from kvd.connectors.vllm.scheduler.copies.resets import allow_resets
from kvd.connectors.vllm.scheduler.copies.saves import Saves
from kvd.connectors.vllm.scheduler.copies.verify import Verifier
from kvd.connectors.vllm.scheduler.events import Events, can_announce
from kvd.connectors.vllm.scheduler.fanout import Fanout
from kvd.connectors.vllm.scheduler.figures import Figures
from kvd.connectors.vllm.scheduler.handoffs import Handoffs
from kvd.connectors.vllm.scheduler.lookups import Lookups
from kvd.connectors.vllm.scheduler.matcher import Matcher
from kvd.connectors.vllm.scheduler.model_changes import ModelChanges
from kvd.connectors.vllm.scheduler.naming import Namer
from kvd.connectors.vllm.scheduler.phases import ADMITTED, KEYED, Phase
from kvd.connectors.vllm.scheduler.request_state import Requests, RequestState
from kvd.connectors.vllm.settings import Settings


class Scheduler:
    """Answers the hooks of vLLM's scheduler, and leaves each job to a part of its own.

    `core`, `pool` and `manager` are vLLM's EngineCore, BlockPool and KVCacheManager. Older versions
    show no manager.
    """

    def __init__(
        self,
        config: Any,
        kv_cache_config: Any,
        settings: Settings,
        plan: Plan,
        core: Any,
        pool: Any,
        manager: Any,
        alone: bool,
    ) -> None:
        self._core, self._blocks_of = core, manager and manager.get_blocks
        size, engine_caches = plan.model.block_tokens, config.cache_config.enable_prefix_caching
        # A state is saved only where vLLM keeps snapshots, and the rest is of no use without it.
        reuses = engine_caches or not plan.has_state
        self._step = Step(plan)
        self.counts: Counter[str] = Counter()
        self.keys = keys = Keys(config, plan.model)
        self.requests = requests = Requests()
        counts, pins, ranks = self.counts, Pins(pool, manager), config.parallel_config.world_size
        self._fanout = fanout = Fanout(settings, plan)
        self.figures = Figures(settings, plan, keys, fanout, core)
        self._namer = Namer(config, requests, keys, self._start_chain)
        self._handoffs = Handoffs(config, kv_cache_config, plan, keys, fanout, alone, counts)
        self._lookups = Lookups(requests, keys, fanout, self._handoffs, plan, reuses)
        self._loads = Loads(config.scheduler_config, plan, requests, pins, counts)
        self._saves = Saves(plan, keys, pins, ranks, settings.timeout, reuses, counts)
        self._verifier = Verifier(settings.verify, plan, pins, ranks, counts)
        self._matcher = Matcher(
            settings,
            size,
            engine_caches,
            fanout,
            self._lookups,
            self._loads,
            self._saves,
            self._verifier,
        )
        replacements = self._namer.adapters.replacements
        self._provenance = Provenance(
            config, plan, keys, replacements, lambda name: compat.has_encoding(core.scheduler, name)
        )
        self._updates = WeightUpdates(config, keys, settings.revision, self._move_keys)
        self._changes = ModelChanges(core, self._updates, self._namer, self._provenance)
        allow_resets(pool, manager, pins, self._loads)
        back_whole_keys(plan, manager)
        self._size, self._hints = size, Hints(fanout.send, counts)
        announces = reuses and can_announce(plan, pool)
        self.events = Events(settings, plan, keys, core, pool, manager) if announces else None

    @property
    def busy(self) -> bool:
        """Whether the engine must keep stepping. A pause and a shutdown wait for this."""
        copying = self._saves.open or self._loads.open or self._verifier.open
        has_news = self._step.plan or self._fanout.outbox or (self.events and self.events.busy)
        return bool(has_news or self.figures.busy or (copying and not self._matcher.is_stuck()))

    @property
    def will_free_pages(self) -> bool:
        return self._saves.will_free_pages

    def add(self, request: Any) -> None:
        state = self.requests.add(request)
        if (hints := getattr(request, "kv_hints", None)) is not None:
            self._hints.arrive(state, hints)
        self._namer.start(state)

    def may_load(self, request: Any) -> bool:
        state = self.requests[request.request_id]
        if state.phase in KEYED:
            return self._lookups.loadable(state) > 0
        return state.phase is Phase.NAMING

    def match(self, request: Any, local: int) -> int | None:
        """The tokens that can be loaded after the engine's own, or None if it is not known yet."""
        state = self.requests[request.request_id]
        self._provenance.match(request, local)
        if state.phase is Phase.NAMING:
            return None
        if (tokens := self._matcher.match(state, local)) is None:
            return None
        if not (self.keys.inputs(request).may_load and state.is_sound):
            tokens = 0
        if local + tokens < state.load.required:
            why = "it came without its media, and their KV could not be loaded. Send it again"
            log.error("kvd: request %r fails: %s", request.request_id, why)
            compat.fail_request(self._core.scheduler, request.request_id, f"kvd: {why}")
            return None
        return tokens

    def loaded_tables(self, request: Any) -> tuple[int, ...]:
        return self._loads.tables(self.requests[request.request_id])

    def hit_sources(self, request: Any, external: int) -> dict[str, int]:
        return self.figures.sources(self.requests[request.request_id], external)

    def admit(self, request: Any, blocks: Any, external: int) -> None:
        """Notes a request's pages, and loads `external` tokens. vLLM calls again after a load."""
        state = self.requests[request.request_id]
        self._updates.just_named = False
        self._provenance.admit(request, blocks, external)
        # vLLM does not wait for the match of a request that must compute its prompt.
        if state.phase is Phase.NAMING:
            self._namer.name(state)
        if state.phase is Phase.QUEUED:
            self._lookups.start(state)
        if state.phase is Phase.DONE and state.blocks is None:
            self.figures.computes(state)
        state.blocks = blocks
        self._loads.admit(state)
        if state.phase is Phase.LOOKUP:
            self._saves.admit(state, self._fanout.stalled)
            self._lookups.queue.leave(state)
            self.counts["lookups"] += state.lookup.query is not None
            state.handoff.received = None
            if external:
                self._step.loads[request.request_id] = self._loads.start(state, external)
                return
            state.load.hit = state.load.local
            self.figures.computes(state)
            self._lookups.release(state)
        if state.phase in (Phase.LOOKUP, Phase.LOAD_ENDED):
            self.requests.move(state, Phase.RUNNING)

    def next_step(self, output: Any) -> Step:
        """The workers' work for the step that vLLM has just scheduled."""
        self._provenance.step(output, lambda request_id: self.requests[request_id].request)
        self._namer.name_ready()
        self._fanout.collect()
        # Asked now, a preempted request has its answer in time to keep its place in the queue.
        for state in map(self.requests.get, output.preempted_req_ids or ()):
            if state and state.phase in ADMITTED and state.request.status.name == "PREEMPTED":
                self._lookups.start_over(state)
        for state in self._lookups.queue.due():
            self._lookups.start(state)
        step, self._step = self._step, Step()
        self._plan_saves(output, step)
        if self.events:
            for request_id, scheduled in output.num_scheduled_tokens.items():
                if (state := self.requests.get(request_id)) and state.phase in KEYED:
                    self.events.step(state, scheduled)
        step.lease_calls, self._fanout.outbox = self._fanout.outbox, []
        step.tokens = self.figures.step()
        step.acked, step.adapters_to_name = dict(self._changes.acked), self._namer.adapters.asks()
        for state in map(self.requests.get, step.loads):
            if state and state.request.lora_request:
                step.load_adapters[state.request.request_id] = state.request.lora_request
        return step

    def update(self, report: Report | None, loaded: set[str], failed: set[str]) -> None:
        """Takes the workers' report on a step, and the ids of the loads that have ended."""
        self._fanout.collect(report.answers if report else ())
        for request, index in self._verifier.update(report.verdicts if report else ()):
            # It saves its own in their place, lest a pull fetch the wrong ones again.
            if state := self.requests.get(request.request_id):
                state.save.saved = min(state.save.saved, index)
        for number, succeeded in report.saves if report else ():
            if state := self._saves.answer(number, succeeded):
                self._handoffs.settle(state)
                if self.events and state.request.is_finished():
                    self.events.finish(state)
        for request_id in loaded & self._loads.open.keys():
            state = self._loads.end(request_id, request_id in failed)
            self.figures.loaded(state)
            self._lookups.release(state)
        if report:
            self._changes.update(report.events)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Ends a request, and returns decode's parameters. Its pages may be freed at once."""
        state = self.requests[request.request_id]
        self._namer.finish(state)
        if state in self._hints:
            self._hints.finish(state, self._context(state) if state.phase in KEYED else [])
        if state.phase in KEYED:
            self._drop(state)
        self._loads.finish(state)
        self.requests.remove(state)
        if self.events:
            self.events.finish(state)
        params = self._handoffs.finish(state)
        if params and request.mm_features:
            params |= carried_media.params(self.keys.inputs(request))
        return params

    def reset(self) -> bool:
        """Follows a reset of vLLM's cache. False if a load still holds pages of the old keys."""
        return self._updates.cache_reset()

    def close(self) -> None:
        if self.events:
            self.events.close()
        self._changes.close()
        self._namer.close()
        for state in self.requests:
            self._handoffs.withdraw(state)
        self._fanout.close()
        self.figures.close()

    def _start_chain(self, state: RequestState) -> None:
        chain = self.keys.chain(state.request)
        state.load.allowed = compat.reads_external_kv(state.request)
        self._handoffs.add(state, chain)
        if chain:
            state.chain = chain
            self._lookups.enqueue(state)
        else:
            self.requests.move(state, Phase.DONE)

    def _context(self, state: RequestState) -> list[bytes]:
        """The keys of the whole blocks that a request has computed or found, stored yet or not."""
        request, chain = state.request, state.chain
        computed = min(request.num_computed_tokens, request.num_tokens - chain.lookahead)
        return chain.keys(max(computed // self._size, state.save.saved) * self._size)

    def _plan_saves(self, output: Any, step: Step) -> None:
        block_state = getattr(output, "kv_connector_block_state", None)
        offers = block_state.boundary_state_offloads if block_state else {}
        for request_id in output.num_scheduled_tokens | offers:
            state = self.requests.get(request_id)
            if state and self._saves.may_save(state):
                scheduled = output.num_scheduled_tokens.get(request_id, 0)
                snapshots = offers.get(request_id, [])
                if copies := self._saves.plan(state, scheduled, snapshots, self._blocks_of):
                    if not (self._handoffs.is_awaited(state) or state in self._hints):
                        copies = [copy._replace(may_decline=True) for copy in copies]
                    step.saves[self._saves.start(state, copies)] = copies
                if not state.save.borrows_kv:
                    step.checks += self._verifier.plan(
                        state.request, scheduled, self._blocks_of, state.blocks
                    )

    def _move_keys(self) -> bool:
        """Gives all requests new keys. Those under way may mix weights, so they save no more."""
        self.keys.reset()
        if self.events:
            self.events.move_keys()
        self._lookups.queue.clear()
        for state in [state for state in self.requests if state.phase in KEYED]:
            chain = self.keys.chain(state.request)
            self._verifier.forget(state.request.request_id)
            self._handoffs.reset(state, chain)
            if state.phase is not Phase.LOADING:
                self._lookups.release(state)
            state.save.allowed, state.save.saved = False, 0
            if not chain:
                self._drop(state)
                continue
            state.chain = chain
            if state.phase not in ADMITTED:
                self._lookups.enqueue(state)
        return not self._loads.parked

    def _drop(self, state: RequestState) -> None:
        """Moves no more KV for a request. A load in flight keeps its lease until it has ended."""
        is_loading = state.phase is Phase.LOADING
        self.requests.move(state, Phase.DRAINING if is_loading else Phase.DONE)
        self._verifier.forget(state.request.request_id)
        self._lookups.queue.leave(state)
        if not is_loading:
            self._lookups.release(state)
