"""SGLang's radix-cache back end for kvd. docs/sglang.md is its manual."""

import time
from typing import Any


def register() -> None:
    """Makes the back end `kvd` known. Each process of SGLang calls this before it loads a model."""
    from sglang.srt.mem_cache.registry import register_radix_cache_backend

    from kvd.connectors.sglang.allocation import share_cpu_pools

    started_ns = time.time_ns()

    def build(context: Any) -> Any:
        from kvd.connectors.sglang.start import build_cache

        return build_cache(context, started_ns)

    register_radix_cache_backend("kvd", build)
    share_cpu_pools()
