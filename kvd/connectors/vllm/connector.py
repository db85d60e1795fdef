"""The class that vLLM calls. Each hook hands over to the scheduler's half or the worker's."""

from typing import Any

import torch
import vllm.config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.worker_base import WorkerBase

from kvd.connectors.common.description import describe
from kvd.connectors.common.logs import log
from kvd.connectors.vllm import compat, sharing
from kvd.connectors.vllm.hooks import caller
from kvd.connectors.vllm.identity.model_name import name_parts, weights_on_node
from kvd.connectors.vllm.identity.release import warn_if_unsupported
from kvd.connectors.vllm.messages import Rank, Step
from kvd.connectors.vllm.metrics import BYPASSES, PromMetrics, Stats
from kvd.connectors.vllm.plan import make_plan
from kvd.connectors.vllm.scheduler.handoff_role import is_alone
from kvd.connectors.vllm.scheduler.scheduler import Scheduler
from kvd.connectors.vllm.settings import (
    Settings,
    Uncacheable,
    check_engine,
    explain_failure_policy,
    recompute_failed_loads,
)
from kvd.connectors.vllm.worker import gpu
from kvd.connectors.vllm.worker.allocation import SharedZeros
from kvd.connectors.vllm.worker.comparison import Rounding
from kvd.connectors.vllm.worker.layout import preferred_layout
from kvd.connectors.vllm.worker.pages import layer_notes, position_of, read_pages
from kvd.connectors.vllm.worker.states import daemon_deals_heads
from kvd.connectors.vllm.worker.watcher import ModelWatcher
from kvd.connectors.vllm.worker.worker import Worker


class KvdConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """vLLM makes one of these in its scheduler, and one in each worker."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config.kv_transfer_config)
        check_engine(vllm_config)
        self._groups: list[compat.CacheGroup] = []
        self._uncacheable = ""
        try:
            self._groups = compat.cache_groups(kv_cache_config)
        except Uncacheable as why:
            self._uncacheable = str(why)
        if role == base.KVConnectorRole.SCHEDULER:
            warn_if_unsupported()
            recompute_failed_loads(vllm_config.kv_transfer_config)
        # The scheduler's half exists once the ranks have described their pages.
        self._scheduler: Scheduler | None = None
        self._pool: Any = None
        self._worker: Worker | None = None
        self._rank: Rank | None = None
        self._failed_blocks: set[int] = set()

    # What vLLM asks before it allocates.

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        return preferred_layout(vllm_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        return gpu.cache_access(Settings.of(kv_transfer_config))

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        """0.34 assumes not, and then drops the last block of each hit for a drafter."""
        return True

    @property
    def prefer_cross_layer_blocks(self) -> bool:
        """Whether to ask for one tensor, which a device copies in longer runs. A CPU cannot."""
        is_uniform = len(self._groups) == 1
        return compat.HAS_CROSS_LAYER_HOOKS and is_uniform and not current_platform.is_cpu()

    @property
    def requires_kv_delivery(self) -> bool:
        return self._kv_transfer_config.kv_role == "kv_producer"

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_mem_pool_context(self) -> SharedZeros | None:
        return SharedZeros() if current_platform.is_cpu() else None

    # The worker's hooks.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        gpu.leave_room()
        config = self._vllm_config
        layers = config.compilation_config.static_forward_context
        number = parallel_state.get_world_group().rank_in_group
        position = position_of(config)
        if any(group.state for group in self._groups):
            position = position._replace(state_by_head=daemon_deals_heads(self._settings))
        try:
            pages = read_pages(self._groups, kv_caches, layers, position)
        except Uncacheable as why:
            self._uncacheable = str(why)
        if self._uncacheable:
            self._rank = Rank(number, self._settings.node(), [], {}, uncacheable=self._uncacheable)
            return
        notes = layer_notes(self._groups, layers)
        outer = getattr(vllm.config.get_current_vllm_config_or_none(), "kv_transfer_config", None)
        alone = is_alone(config.kv_transfer_config, outer)
        parts, weights = [p.part for p in pages], weights_on_node(config, self._settings.revision)
        self._rank = Rank(number, self._settings.node(), parts, notes, alone, weights)
        zeroes = getattr(self._kv_cache_config, "needs_kv_cache_zeroing", False)
        watcher = ModelWatcher(caller(WorkerBase), number, self._settings.timeout)
        self._worker = Worker(self._settings, number, pages, zeroes, watcher, Rounding.of(config))
        if number == 0:
            explain_failure_policy(outer)

    def register_cross_layers_kv_cache(self, kv_cache: torch.Tensor, attn_backend: Any) -> None:
        self.register_kv_caches(
            compat.layers_of_cross_layer_tensor(kv_cache, attn_backend, self._kv_cache_config)
        )

    def get_handshake_metadata(self) -> Rank | None:
        return self._rank

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.detach()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.attach()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Loads end before their request runs."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """All layers are saved at once, after the forward pass."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.ended_loads() if self._worker else {}
        failed = {request_id for request_id, spoilt in ended.items() if spoilt}
        return base.KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Older versions call this and the next in place of `get_transfer_results`."""
        ended = self._worker.ended_loads() if self._worker else {}
        self._failed_blocks.update(*ended.values())
        return None, set(ended)

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._failed_blocks = self._failed_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> Any:
        return self._worker.report() if self._worker else None

    # The scheduler's hooks.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._pool = gpu_block_pool

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Any]) -> None:
        ranks = [rank for rank in metadata.values() if isinstance(rank, Rank)]
        if self._scheduler is not None:  # vLLM repeats the handshake after a checkpoint
            return
        if not ranks:
            log.warning("kvd: the enclosing connector drops kvd's handshake, so nothing is cached")
            return
        config, settings = self._vllm_config, self._settings
        snapshots = config.cache_config.enable_prefix_caching
        copies = [rank.weights for rank in sorted(ranks, key=lambda rank: rank.number)]
        packed = any(part.kind.encoding for rank in ranks for part in rank.parts)
        try:
            name = name_parts(config, settings, copies, packed)
            plan = make_plan(name.name, ranks, settings, snapshots)
        except Uncacheable as why:
            sharing.run_uncached(config.kv_transfer_config.kv_role, str(why))
            return
        title = str(config.model_config.served_model_name)
        plan = plan._replace(description=describe(title, name, plan.model))
        sharing.check_role(config.kv_transfer_config.kv_role, plan)
        core, manager = caller(EngineCore), getattr(self, "_kv_cache_manager", None)
        self._scheduler = Scheduler(
            config, self._kv_cache_config, settings, plan, core, self._pool, manager, ranks[0].alone
        )
        sharing.explain(plan, ranks)
        if not snapshots and plan.has_state:
            log.warning(
                "kvd: without prefix caching, a model with recurrent state is handed off but not "
                "reused. For hits, pass --enable-prefix-caching"
            )

    def on_new_request(self, request: Any) -> None:
        if self._scheduler:
            self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return bool(self._scheduler and self._scheduler.may_load(request))

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens) if self._scheduler else 0
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return self._scheduler.loaded_tables(request) if self._scheduler else ()

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict:
        if not (self._scheduler and num_external_tokens):
            return {}
        sources = self._scheduler.hit_sources(request, num_external_tokens)
        return {base.CacheHitSource(name): tokens for name, tokens in sources.items()}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.admit(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.next_step(scheduler_output) if self._scheduler else Step()

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler:
            self._scheduler.update(
                connector_output.kv_connector_worker_meta,
                connector_output.finished_recving or set(),
                getattr(connector_output, "failed_recving", set()),
            )

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request) if self._scheduler else None

    def request_finished_all_groups(
        self, request: Any, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished(request, block_ids)

    def take_events(self) -> list[Any]:
        events = self._scheduler and self._scheduler.events
        return events.take() if events else []

    def has_pending_block_frees(self) -> bool:
        return bool(self._scheduler and self._scheduler.will_free_pages)

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler and self._scheduler.busy)

    def reset_cache(self) -> bool:
        return self._scheduler.reset() if self._scheduler else True

    # Both halves'.

    def get_kv_connector_stats(self) -> Stats | None:
        if not self._scheduler:
            return None
        counts, bypasses = self._scheduler.counts, self._scheduler.keys.bypasses.counts
        data = dict(+counts) | {BYPASSES + cause: count for cause, count in bypasses.items()}
        data |= self._scheduler.figures.take()
        counts.clear()
        bypasses.clear()
        return Stats(data) if data else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> PromMetrics:
        return PromMetrics(*args)

    def shutdown(self) -> None:
        for half in self._scheduler, self._worker:
            if half:
                half.close()
        self._scheduler = self._worker = None
