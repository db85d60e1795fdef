"""Puts a CPU engine's KV in memory that the daemon can map."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_memory
from torch.overrides import TorchFunctionMode

from kvd.client.shared import shared_zeros


class _SharedZeros(TorchFunctionMode):
    """Answers a pool's `torch.zeros(shape, dtype=...)`. If that call changes, copies are staged."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and len(args) == 1 and "dtype" in kwargs:
            return shared_zeros(args[0], dtype=kwargs["dtype"])
        return func(*args, **kwargs)


def share_cpu_pools() -> None:
    for pool in "MHATokenToKVPool", "MLATokenToKVPool":
        target = f"sglang.srt.mem_cache.memory_pool.{pool}._create_buffers"
        HookRegistry.register(target, _create_buffers, HookType.AROUND)


def _create_buffers(create: Callable, pool: Any) -> None:
    if str(pool.device) != "cpu" or get_memory().radix_cache_backend != "kvd":
        return create(pool)
    with _SharedZeros():
        return create(pool)
