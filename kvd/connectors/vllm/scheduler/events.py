"""Tells routers of kvd's blocks, among the engine's own KV events."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvd.connectors.common.announcer import Announcer
from kvd.connectors.common.logs import log
from kvd.connectors.vllm import compat
from kvd.connectors.vllm.hooks import Hooks
from kvd.connectors.vllm.keys.keys import Keys
from kvd.connectors.vllm.messages import Plan
from kvd.connectors.vllm.scheduler.event_format import Prompt, RoutedGroup, removed, stored
from kvd.connectors.vllm.scheduler.request_state import RequestState
from kvd.connectors.vllm.settings import Settings

# Routers index these kinds of cache group, and skip the others.
ROUTED_KINDS = "full_attention", "mla_attention", "sink_full_attention"
MAX_ADAPTERS = 1 << 14  # the blocks of the least recently used are withdrawn


def can_announce(plan: Plan, pool: Any) -> bool:
    """Whether this engine publishes KV events, and kvd can add to them. Logs why it cannot."""
    if not pool.enable_kv_cache_events:
        return False
    if not hasattr(pool, "generate_event_extra_keys"):
        log.warning("kvd: routers are not told of kvd's blocks; that needs vLLM 0.34")
    elif list(plan.nodes) != [plan.scheduler_node]:
        log.warning("kvd: routers are not told of kvd's blocks, as this engine spans nodes")
    else:
        return True
    return False


def _reused_groups(plan: Plan) -> list[str]:
    """The groups that a lookup asks for. Others may be only handed off."""
    groups, shards = plan.model.groups, plan.nodes[plan.scheduler_node].reused
    layers = {layer for shard in shards or () for layer in shard.layers or ()}
    return [name for name in groups if not shards or layers.intersection(groups[name].layers)]


class Events:
    """Announces the blocks that requests use, under the cache group that routers go by.

    `core`, `pool` and `manager` are vLLM's EngineCore, BlockPool and KVCacheManager.
    """

    def __init__(
        self, settings: Settings, plan: Plan, keys: Keys, core: Any, pool: Any, manager: Any
    ) -> None:
        self._keys, self._core, self._pool = keys, core, pool
        kinds = manager.kv_cache_event_metadata
        reused = [number for number, table in plan.tables.items() if table.is_reused]
        number = min(reused, key=lambda i: (kinds[i][0] not in ROUTED_KINDS, i))
        span = manager.coordinator.single_type_managers[number].block_size
        self._group = RoutedGroup(number, kinds[number][0], kinds[number][1], span)
        self._size = plan.model.block_tokens
        self._epoch = keys.epoch
        self._used: dict[RequestState, int] = {}  # the leading keys that the announcer has
        self._adapters: dict[str, str] = {}  # each name's last contents, in order of use
        self._announcer = Announcer(
            settings.socket,
            settings.timeout,
            plan.model,
            _reused_groups(plan),
            partial(compat.wake, core),
        )
        self._hooks = Hooks()
        self._hooks.wrap(pool, "reset_prefix_cache", self._reset_prefix_cache)

    @property
    def busy(self) -> bool:
        """Whether the engine should step, to publish. One that is paused or asleep must not."""
        return self._announcer.busy and not self._core.is_sleeping()

    def step(self, state: RequestState, scheduled: int) -> None:
        """Follows the blocks that a request has once it has computed `scheduled` more tokens."""
        request = state.request
        hashed = len(request.block_hashes) * self._pool.hash_block_size
        keyed = request.num_tokens - state.chain.lookahead
        count = min(request.num_computed_tokens + scheduled, hashed, keyed) // self._size
        if count > self._used.get(state, 0) and self._has_current_adapter(request):
            self._used[state] = count
            prompt = Prompt(request, self._pool, self._size, self._group.span)
            self._announcer.use(state.chain.keys(count * self._size), prompt)

    def finish(self, state: RequestState) -> None:
        """Call it when a request has ended, and again as each of its last saves does."""
        if not state.save.in_flight and (count := self._used.pop(state, 0)):
            self._announcer.check(state.chain.keys(count * self._size))

    def move_keys(self) -> None:
        """Withdraws everything if the engine has moved to other keys."""
        if self._epoch != self._keys.epoch:
            self._epoch = self._keys.epoch
            self._used.clear()
            self._announcer.forget_all()

    def take(self) -> list[Any]:
        runs, withdrawn = self._announcer.take()
        return [*(stored(run, self._group) for run in runs), *removed(withdrawn, self._group)]

    def close(self) -> None:
        self._hooks.close()
        self._announcer.close()

    def _has_current_adapter(self, request: Any) -> bool:
        """False if its adapter has changed under it. Withdraws the blocks of an earlier one."""
        if not (lora := request.lora_request):
            return True
        if not (contents := self._keys.inputs(request).adapter):
            return False
        if self._adapters.get(lora.name, contents) != contents:
            self._forget_adapter(lora.name)
        self._adapters.pop(lora.name, None)
        self._adapters[lora.name] = contents
        if len(self._adapters) > MAX_ADAPTERS:
            self._forget_adapter(next(iter(self._adapters)))
        return True

    def _forget_adapter(self, name: str) -> None:
        del self._adapters[name]
        self._announcer.forget(lambda content: content.lora_name == name)

    def _reset_prefix_cache(self, reset: Callable[[], bool]) -> bool:
        """Announces everything again after the `AllBlocksCleared` that vLLM sends for its own.

        Routers may take that for all tiers or for one, so it is all withdrawn just before.
        """
        place = len(self._pool.kv_event_queue)
        if is_reset := reset():
            withdrawn = self._announcer.start_over()
            self._pool.kv_event_queue[place:place] = removed(withdrawn, self._group)
        return is_reset
