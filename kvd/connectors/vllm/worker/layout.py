"""The KV layout that kvd asks vLLM for."""

import sys
import traceback
from typing import Any

from vllm.platforms import current_platform

from kvd.connectors.vllm import compat
from kvd.connectors.vllm.worker.rows import best_layout


def preferred_layout(config: Any) -> str | None:
    """The layout that copies fastest. vLLM drops it if a back end lacks it: kvd reads them all."""
    if not current_platform.is_cuda() or compat.HAS_CROSS_LAYER_HOOKS or _has_siblings():
        return None
    if config.model_config is None:
        return None
    hisparse = getattr(config.attention_config, "hisparse_config", None)
    return best_layout(config.model_config.use_mla, hisparse is not None)


def _has_siblings() -> bool:
    """Whether MultiConnector is asking. It fails on differing answers, and the config hides it."""
    callers = traceback.walk_stack(sys._getframe())
    return any(
        frame.f_globals.get("__name__", "").endswith(".multi_connector") for frame, _ in callers
    )
