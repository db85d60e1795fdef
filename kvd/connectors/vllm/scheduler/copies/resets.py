"""Lets vLLM empty its prefix cache whenever it could without kvd."""

from typing import Any

from kvd.connectors.vllm.scheduler.copies.loads import Loads
from kvd.connectors.vllm.scheduler.copies.pins import Pins


def allow_resets(pool: Any, manager: Any, pins: Pins, loads: Loads) -> None:
    """Wraps the pool's reset, so that the references that kvd has caused do not block it.

    vLLM will not reset, pause or sleep while a page is referenced, and asks no connector first.
    Without kvd, only running requests refer to pages. With it, so do copies, requests that wait for
    a load, and steps in flight. A reset only forgets hashes and hands out no page, so those
    references can step aside for it.
    """
    reset = pool.reset_prefix_cache

    def reset_prefix_cache() -> bool:
        if manager is None:  # older versions do not show whose a page is
            blocks = pins.blocks()
        elif _holders(manager) <= {state.request.request_id for state in loads.parked}:
            loads.void(manager)
            blocks = [b for b in pool.blocks if not b.is_null for _ in range(b.ref_cnt)]
        else:
            blocks = []  # vLLM refuses, and says why
        pool.free_blocks(blocks)
        try:
            return reset()
        finally:
            pool.touch(blocks)

    pool.reset_prefix_cache = reset_prefix_cache


def _holders(manager: Any) -> set[str]:
    tables = manager.coordinator.single_type_managers
    return {name for table in tables for name, blocks in table.req_to_blocks.items() if blocks}
