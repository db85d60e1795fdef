"""Lets the scheduler drive the cache, through SGLang's plug-in hooks.

SGLang polls only the caches that it knows by name. These hooks are set only where kvd is chosen.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers.io_struct import ClearHiCacheReqOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from kvd.connectors.common.logs import log
from kvd.connectors.sglang.cache import KvdRadixCache
from kvd.connectors.sglang.settings import refuse

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
COMPONENTS = "sglang.srt.managers.scheduler_components"
UPDATER = f"{COMPONENTS}.weight_updater.SchedulerWeightUpdaterManager"
STREAMER = f"{COMPONENTS}.output_streamer.SchedulerOutputStreamer"
CHECKPOINTS = f"{COMPONENTS}.checkpoint_manager.SchedulerCheckpointManager"
FLUSHER = f"{COMPONENTS}.flush_wrapper.SchedulerFlushWrapper"
WEIGHT_UPDATES = [
    "begin_weight_update",
    "end_weight_update",
    "plugin_weight_update",
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "update_weights_from_ipc",
    "update_weights_from_tensor",
]
# Any other action of `check_weights` may write them, as `reset_tensors` does.
READING_CHECKS = {"checksum", "compare", "raw_checksum", "snapshot"}


def loses_weights(engine: Any, tags: list[str] | None) -> bool:
    """Whether the weights come back as garbage after this memory is released. No tags mean all."""
    is_dropped = engine.enable_memory_saver and not engine.enable_weights_cpu_backup
    return is_dropped and (not tags or "weights" in tags)


def install(tree: KvdRadixCache, engine: Any) -> None:
    def after(action: Callable[[], None]) -> Callable:
        """A hook that runs the method after `action`."""

        def hook(method: Callable, *args: Any, **kwargs: Any) -> Any:
            action()
            return method(*args, **kwargs)

        return hook

    def within(action: Callable[[Callable], Any]) -> Callable:
        """A hook that leaves the call to `action`."""
        return lambda method, *args, **kwargs: action(partial(method, *args, **kwargs))

    def adopt(method: Callable, scheduler: Any) -> None:
        # The scheduler's switch for a tree with a store of its own. It loads nothing of LMCache.
        scheduler.enable_lmcache = True
        method(scheduler)

    def load_adapter(method: Callable, scheduler: Any, request: Any) -> Any:
        began = time.time_ns()
        if (result := method(scheduler, request)).success:
            tree.keys.add_adapter(request, began)
        return result

    def decode(method: Callable, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """SGLang aborts a last request that finds no slot, though a copy is about to free some."""
        is_alone = len(batch.reqs) == 1 and not batch.reqs[0].finished()
        if is_alone and tree.transfers_in_flight() and not batch.check_decode_mem():
            return None
        return method(scheduler, batch, *args, **kwargs)

    def check_weights(method: Callable, updater: Any, request: Any) -> Any:
        if request.action not in READING_CHECKS:
            tree.weights_change()
        return method(updater, request)

    def release_memory(method: Callable, updater: Any, request: Any) -> Any:
        tree.drain()
        if loses_weights(engine, request.tags):
            tree.weights_change()
        return method(updater, request)

    def clear_storage(*_: Any) -> Any:
        log.warning("kvd: other engines use these blocks too, so only `kvd clear` drops them")
        return ClearHiCacheReqOutput(success=False)

    hooks = {
        f"{SCHEDULER}.init_running_status": adopt,
        f"{SCHEDULER}.increment_scheduler_iterations": after(tree.step),
        f"{SCHEDULER}._prefetch_kvcache": lambda _method, _scheduler, req: tree.arrive(req),
        f"{SCHEDULER}.update_running_batch": decode,
        f"{SCHEDULER}.flush_cache": within(tree.flush),
        f"{SCHEDULER}._pp_flush_idle": within(tree.poll_flush),
        f"{FLUSHER}.handle": within(tree.poll_flush),
        f"{FLUSHER}.check_pending": within(tree.poll_flush),
        f"{SCHEDULER}.load_lora_adapter": load_adapter,
        f"{SCHEDULER}.clear_hicache_storage_wrapped": clear_storage,
        f"{UPDATER}.check_weights": check_weights,
        f"{UPDATER}.release_memory_occupation": release_memory,
        f"{CHECKPOINTS}._release": after(tree.keys.expect_clones),
        f"{STREAMER}._get_storage_backend_type": lambda _method, _streamer: "kvd",
    } | {f"{UPDATER}.{name}": after(tree.weights_change) for name in WEIGHT_UPDATES}
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()
    # SGLang only logs a hook that fails, and a missed update of weights would give wrong answers.
    if missing := sorted(hooks.keys() - HookRegistry._patched):
        refuse(f"this release of SGLang, which lacks {missing}", "upgrade kvd")
