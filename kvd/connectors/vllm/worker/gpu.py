"""What kvd asks of vLLM's cache on a GPU, and the room that it keeps there for the daemon."""

import functools
from contextlib import ExitStack, suppress
from typing import Any

import torch
from vllm import envs
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.platforms import current_platform

import kvd
from kvd.client.paths import headroom
from kvd.client.paths.choice import staging_is_chosen
from kvd.client.paths.device import Device
from kvd.connectors.common.logs import log
from kvd.connectors.vllm.settings import Settings

# With a connector, vLLM refuses these layouts unless its extensible cache is off.
_SPREAD = ("LHBNC", "BHLNC")

_room = ExitStack()


def cache_access(settings: Settings) -> Any:
    access = base.KVCacheAccess
    if not _daemon_copies():
        return access.IN_PROCESS if envs.VLLM_KV_CACHE_LAYOUT not in _SPREAD else access.LEGACY_IPC
    if not settings.cuda_vmm:
        return access.LEGACY_IPC
    # This is all that a worker asks of a connector before it measures the free memory.
    if parallel_state.model_parallel_is_initialized():
        _hold_room(settings.socket)
    return access.EXPORTS_FD


def uses_vmm(settings: Settings) -> bool:
    """Whether the daemon maps the pages. Older versions replace them in sleep, unannounced."""
    return settings.cuda_vmm and hasattr(base, "KVCacheAccess")


def leave_room() -> None:
    """Frees the memory that was held for the daemon, now that the cache has its size."""
    _room.close()


def _daemon_copies() -> bool:
    with suppress(kvd.InvalidRequest):  # attaching reports it, and the engine runs on
        if staging_is_chosen():
            return False
    return bool(current_platform.is_cuda())


@functools.cache  # vLLM asks again after it has measured
def _hold_room(socket: str | None) -> None:
    device = Device(torch.device("cuda", torch.accelerator.current_device_index()))
    try:
        if size := headroom.hold_room(socket, device, _room):
            log.info("kvd: %d MiB of this GPU are kept for the daemon", size >> 20)
    except kvd.Error as error:
        log.warning("kvd: none of this GPU could be kept for the daemon: %s", error)
