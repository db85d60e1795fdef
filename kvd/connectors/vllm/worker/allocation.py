"""Puts a CPU engine's KV cache in memory that the daemon can map."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kvd.client.shared import shared_zeros


class SharedZeros(TorchFunctionMode):
    """Answers vLLM's `torch.zeros(size, dtype=int8)`. If that call changes, copies are staged."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        on_cpu = torch.device(kwargs.get("device") or "cpu").type == "cpu"
        if func is torch.zeros and kwargs.get("dtype") is torch.int8 and on_cpu and len(args) == 1:
            shape = (args[0],) if isinstance(args[0], int) else args[0]
            # Writing faults the memory in now, rather than in the first requests.
            return shared_zeros(shape, dtype=torch.int8)
        return func(*args, **kwargs)
