"""Cross-layer blocks, with an older release's own classes. test_older_release.py runs this."""

from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.engine.arg_utils import EngineArgs
from vllm.v1 import kv_cache_interface as vllm_kv
from vllm.v1.attention.backends import flash_attn
from vllm.v1.worker.kv_connector_model_runner_mixin import KVConnectorModelRunnerMixin
from vllm.v1.worker.utils import AttentionGroup

from kvd.connectors.vllm import connector as module
from kvd.connectors.vllm.compat import cache_groups
from kvd.connectors.vllm.worker import pages
from tests.connectors.vllm.engines import kvd_config, multi_config
from tests.connectors.vllm.ranks import BLOCKS, FakeRank, copy

BACKEND = flash_attn.FlashAttentionBackend
NAMES = [f"model.layers.{number}.self_attn.attn" for number in range(4)]
SPEC = vllm_kv.FullAttentionSpec(block_size=16, num_kv_heads=3, head_size=64, dtype=torch.float32)
CACHE = vllm_kv.KVCacheConfig(
    BLOCKS,
    [vllm_kv.KVCacheTensor(BLOCKS * SPEC.page_size_bytes, [name]) for name in NAMES],
    [vllm_kv.KVCacheGroupSpec(NAMES, SPEC)],
)


@pytest.fixture
def multi(weights):
    def make(*connectors):
        transfer = vllm.config.KVTransferConfig(**multi_config(*connectors))
        args = EngineArgs(
            str(weights("gqa")), skip_tokenizer_init=True, kv_transfer_config=transfer
        )
        config = args.create_engine_config()
        layer = SimpleNamespace(get_attn_backend=lambda: BACKEND)
        config.compilation_config.static_forward_context.update(dict.fromkeys(NAMES, layer))
        return MultiConnector(config, KVConnectorRole.WORKER, CACHE)

    return make


def test_this_is_the_older_release():
    assert vllm.__version__ == "0.28.0"


def test_the_layout_is_used_only_if_all_want_it(multi, monkeypatch):
    kvd, indifferent = kvd_config("s"), {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    alone, twice, mixed, empty = multi(kvd), multi(kvd, kvd), multi(kvd, indifferent), multi()
    assert not alone.prefer_cross_layer_blocks
    monkeypatch.setattr(module, "current_platform", SimpleNamespace(is_cpu=lambda: False))
    wishes = [each.prefer_cross_layer_blocks for each in (alone, twice, mixed, empty)]
    assert wishes == [True, True, False, False]


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_the_tensor_is_taken_as_it_is(multi, daemon, name, monkeypatch, layout):
    def registered():
        groups = [[AttentionGroup(BACKEND, NAMES, SPEC, 0)]]
        layers, tensor, backend = KVConnectorModelRunnerMixin.allocate_uniform_kv_caches(
            CACHE, groups, "auto", torch.device("cpu"), [16]
        )
        outer = multi(kvd_config(daemon.socket))
        outer.register_cross_layers_kv_cache(tensor, backend)
        # vLLM's own views of the layers are the oracle, and the connector's views are copied.
        rank = FakeRank(cache_groups(CACHE)[0], layers, BACKEND, range(4), heads=3)
        rank.pages = outer._connectors[0]._worker._pages
        return rank

    alone = SimpleNamespace(rank_in_group=0, world_size=1)
    for group in "world", "tp", "dcp":
        monkeypatch.setattr(pages.parallel_state, f"get_{group}_group", lambda: alone)
    worker = SimpleNamespace(model_runner=None, get_model=torch.nn.Module)  # none is on the stack
    monkeypatch.setattr(module, "caller", lambda kind: worker)
    monkeypatch.setattr(flash_attn, "get_kv_cache_layout", lambda: layout)
    copy("save", [registered()], daemon.socket, name)
    copy("load", [registered()], daemon.socket, name)
    apart = {layer: torch.zeros(BLOCKS, 3, 16, 128) for layer in NAMES}
    reader = FakeRank(cache_groups(CACHE)[0], apart, BACKEND, range(4), heads=3)
    copy("load", [reader], daemon.socket, name)
