"""What vLLM makes of kvd's answers on a GPU, and its hooks on the stand-in for libcuda."""
# ruff: noqa: F811 (the stand-in's fixtures are imported)

from types import SimpleNamespace

import pytest
import torch
from vllm.config import CacheConfig, KVTransferConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.platforms import PlatformEnum, current_platform
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.worker import extensible_kv_cache

from kvd.client.paths import choice
from kvd.connectors.vllm import register
from kvd.connectors.vllm.connector import KvdConnector
from kvd.connectors.vllm.messages import Copy, Load, Rank, Step
from kvd.connectors.vllm.plan import make_plan
from kvd.connectors.vllm.settings import Settings
from kvd.connectors.vllm.worker import gpu as kvd_gpu
from kvd.connectors.vllm.worker.worker import Worker
from tests.connectors.vllm.engines import kvd_config, multi_config
from tests.connectors.vllm.ranks import TOKENS
from tests.connectors.vllm.worker.test_layouts import rank
from tests.copy.cuda.conftest import gpu, late, libraries, start_daemon  # noqa: F401
from tests.copy.cuda.test_headroom import MIB, memory  # noqa: F401
from tests.daemons import wait_until


def pretend(monkeypatch, kind):
    register()
    monkeypatch.setattr(current_platform, "_enum", PlatformEnum[kind.upper()])


def is_extensible(transfer, **cache):
    config = SimpleNamespace(
        cache_config=CacheConfig(**cache),
        kv_transfer_config=KVTransferConfig(**transfer),
        parallel_config=SimpleNamespace(enable_elastic_ep=False),
    )
    VllmConfig._resolve_extensible_kv_cache(config)
    return config.cache_config.enable_extensible_kv_cache


@pytest.mark.parametrize(
    ("kind", "staged", "cuda_vmm", "extensible"),
    [
        ("cuda", "", False, False),
        ("cuda", "", True, True),
        ("cuda", "1", False, True),
        ("cuda", "1", True, True),
        ("cuda", "maybe", False, False),
        ("rocm", "", False, True),
        ("rocm", "", True, True),
        ("cpu", "", True, False),
    ],
)
def test_only_legacy_ipc_turns_the_extensible_cache_off_and_only_descriptors_need_it(
    monkeypatch, kind, staged, cuda_vmm, extensible
):
    monkeypatch.setenv("KVD_STAGED", staged)
    alone = kvd_config("s", cuda_vmm=cuda_vmm)
    pretend(monkeypatch, kind)
    for transfer in alone, multi_config(alone):
        assert is_extensible(transfer) == extensible
        if (kind, staged, cuda_vmm) == ("cuda", "", True):
            with pytest.raises(ValueError, match="file descriptors"):
                is_extensible(transfer, kv_cache_memory_bytes=1 << 30)
        else:
            assert not is_extensible(transfer, kv_cache_memory_bytes=1 << 30)


def test_a_cache_that_fills_the_gpu_is_served_through_sleep_and_wake(
    memory,
    gpu,
    start_daemon,
    monkeypatch,
    name,
):
    gpu.use("cuda-vmm")
    one = rank(layout="LBHNC")
    tensors = list(one.tensors.values())
    pretend(monkeypatch, "cuda")
    monkeypatch.setattr(parallel_state, "model_parallel_is_initialized", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(kvd_gpu, "Device", lambda _: choice.device_of(tensors[0]))
    with start_daemon(cuda_mover="dma") as daemon:
        transfer = KVTransferConfig(**kvd_config(daemon.socket, cuda_vmm=True))
        engine, settings = SimpleNamespace(kv_transfer_config=transfer), Settings.of(transfer)

        # In the order of a GPU worker's start. It leaves 512 MiB free.
        assert extensible_kv_cache.kv_cache_export_handle_types(engine) == 1
        memory.leave(512 * MIB)
        assert extensible_kv_cache.registers_kv_cache_memory(engine)
        kvd_gpu.leave_room()
        worker = Worker(settings, 0, one.pages, zeroes=False)
        connector = SimpleNamespace(_worker=worker)

        described = Rank(0, settings.node(), [p.part for p in one.pages], {})
        plan = make_plan(name, [described], settings, True)
        copies = [Copy(0, plan.model.keys(range(TOKENS), partial=True), one.table, TOKENS % 128)]
        one.fill()
        worker.start_loads(Step(plan))
        worker.start_saves(Step(saves={0: copies}))
        assert wait_until(worker.report).saves == [(0, True)]

        # Sleep and a weight update both do this.
        KvdConnector.unregister_kv_caches(connector)
        gpu.reservations[0].release()
        assert gpu.held(daemon) == 0
        gpu.reservations[0].commit()
        KvdConnector.restore_kv_caches(connector)

        worker.start_loads(Step(loads={"r": Load(copies, one.table)}))
        assert wait_until(worker.ended_loads) == {"r": []}
        one.check()
        assert [attached.path for attached in daemon.status().workers] == ["cuda-vmm"]
        assert memory.least() >= 512 * MIB
        worker.close()


@pytest.mark.parametrize("layout", list(KVCacheLayout), ids=lambda layout: layout.name)
def test_a_staged_engine_starts_in_every_layout(monkeypatch, layout):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout.name)
    pretend(monkeypatch, "rocm")
    assert is_extensible(kvd_config("s")) == layout.is_block_compact
