"""HiSparse, with vLLM's own coordinator. Its worker is a stand-in that spills pages late."""

import copy
from unittest.mock import MagicMock

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.hisparse import connector
from vllm.platforms import current_platform

import kvd
from tests.connectors.vllm.caches.ranks import Rank
from tests.connectors.vllm.caches.test_families import hand_off
from tests.connectors.vllm.simulator import text

HISPARSE = {
    "kv_connector": "HiSparseConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"host_pool_gib": 0.05},
}


class SpillingRank(Rank):
    """Computes into a copy of the host's pages, which stands for those on the device."""

    def initialize_from_config(self, configs):
        super().initialize_from_config(configs)
        self.resident, self.queue, self.seen = {}, [[], []], set()
        for _, cache in self.caches:
            if cache.group.host_resident:
                self.resident[cache] = own = copy.copy(cache)
                own.views = [torch.zeros_like(view) for view in cache.views]
        worker = self.connector._connectors[0].connector_worker = MagicMock()
        worker.start_step = lambda step, *_, **__: self.queue.append(step.command.page_transfers)
        worker.take_transfer_updates, worker.take_completed_host_copies = self.spill, list

    def spill(self):
        transfers = self.queue.pop(0)
        for host, device in self.resident.items():
            for each in transfers:
                source, target = (host, device) if each.restore else (device, host)
                target.views[0][each.host_block_id] = source.views[0][each.host_block_id]
        done = [each.transfer_id for each in transfers]
        return done, done

    def compute(self, cache, request, prefixes, row, start, end):
        if cache not in self.resident:
            super().compute(cache, request, prefixes, row, start, end)
            return
        if (cache, request) not in self.seen:
            self.seen.add((cache, request))
            cache.check(request, prefixes, row, start)
        self.resident[cache].write(request, prefixes, row, start, end)


@pytest.fixture
def hisparse(start, monkeypatch):
    backend = "vllm.v1.hisparse.backend.CUDAHiSparseBackend"
    monkeypatch.setattr(type(current_platform), "get_hisparse_backend_cls", lambda *_: backend)
    monkeypatch.setattr(connector, "HiSparseConnectorWorker", MagicMock())
    args = {"worker": SpillingRank, "tp": 2, "num_gpu_blocks_override": 400}
    return lambda role: start("DeepSeek-V3.2", role, HISPARSE, **args)


def test_hisparse_decodes_and_shares_with_engines_without_it(start, hisparse):
    with start("DeepSeek-V3.2", "kv_producer", tp=4) as plain, hisparse("kv_consumer") as sparse:
        assert hand_off(plain, sparse, text(700)) == 699
        prompt = text(600)
        plain.run(prompt)
        assert sparse.run(prompt)[0] == 512
        prompt = text(600)
        sparse.run(prompt, 10)
        assert plain.run(prompt)[0] == 512


def test_hisparse_is_refused_as_prefill(hisparse):
    with pytest.raises(kvd.InvalidRequest, match="HiSparse"):
        hisparse("kv_producer")
