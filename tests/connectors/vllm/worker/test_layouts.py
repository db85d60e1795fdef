"""Pages of back ends that need a GPU, with the shapes and strides that vLLM's own classes give."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import CacheConfig, KVTransferConfig, PoolerConfig
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1 import kv_cache_interface as vllm_kv
from vllm.v1.attention.backends import utils as backends
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_layout import KVCacheLayout

import kvd
from kvd.bench import vllm_pages
from kvd.client.tensors import Pages
from kvd.connectors.vllm import register
from kvd.connectors.vllm.compat import CacheGroup, cache_groups
from kvd.connectors.vllm.connector import KvdConnector
from kvd.connectors.vllm.messages import Rank
from kvd.connectors.vllm.plan import make_plan
from kvd.connectors.vllm.settings import Settings
from kvd.connectors.vllm.worker.pages import layer_notes
from tests.connectors.vllm.engines import kvd_config, multi_config
from tests.connectors.vllm.ranks import BLOCKS, FakeRank, copy, truth

LAYERS = {f"model.layers.{number}.self_attn.attn": number for number in range(4)}


def rank(
    backend="FLASH_ATTN",
    layout="LBNHC",
    *,
    heads=4,
    layers=LAYERS,
    block_size=16,
    kernel_block_size=None,
    shared=True,
    manager=None,
    spec=None,
    **position,
):
    is_latent = "MLA" in backend
    backend, layout = AttentionBackendEnum[backend].get_class(), KVCacheLayout[layout]
    fields = {
        "block_size": block_size,
        "num_kv_heads": max(heads // position.get("tp", (0, 1))[1], 1),
        "head_size": 16,
        "dtype": torch.float32,
    } | (spec or {})
    spec = (vllm_kv.MLAAttentionSpec if is_latent else vllm_kv.AttentionSpec)(**fields)
    spec = backend.customize_spec(spec)
    size = len(layers) * BLOCKS * spec.page_size_bytes
    raw = (kvd.shared_empty if shared else torch.empty)((size,), dtype=torch.int8).zero_()
    layer_stride, block_stride, *_ = vllm_kv.compute_layout_strides(
        spec, BLOCKS, len(layers), layout
    )
    placement = vllm_kv.KVCacheTensor(size, list(layers), layer_stride, block_stride)
    views = vllm_kv.create_kv_cache_views(raw, spec, BLOCKS, layout, placement, kernel_block_size)
    manager = manager or managers.FullAttentionManager.config()
    group = vllm_kv.KVCacheGroup(dict.fromkeys(layers, spec), manager, block_size, True)
    (group,) = cache_groups(vllm_kv.KVCacheConfig(BLOCKS, [placement], [group]))
    tensors = dict(zip(layers, views, strict=True))
    return FakeRank(group, tensors, backend, list(layers.values()), heads, **position)


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
@pytest.mark.parametrize(
    "backend", ["FLASH_ATTN", "TRITON_ATTN", "FLEX_ATTENTION", "ROCM_AITER_FA"]
)
def test_each_layout_to_another_tp_and_back(daemon, name, backend, layout):
    def one():
        return [rank(backend, layout)]

    def two():
        return [rank("FLASH_ATTN", "LBHNC", block_size=64, tp=(r, 2)) for r in range(2)]

    for model, writer, reader in (name, one, two), (f"{name}-back", two, one):
        copy("save", writer(), daemon.socket, model)
        copy("load", reader(), daemon.socket, model)


@pytest.mark.parametrize(
    "pages",
    [
        {"block_size": 64, "kernel_block_size": 16},
        {"layout": "LBHNC", "block_size": 128, "kernel_block_size": 32},
        {"spec": {"page_size_padded": 10240}},
    ],
    ids=["split", "split HND", "padded"],
)
def test_split_and_padded_pages(daemon, name, pages):
    copy("save", [rank(**pages)], daemon.socket, name)
    copy("load", [rank()], daemon.socket, name)
    copy("load", [rank(**pages)], daemon.socket, name)


def test_a_device_that_cannot_be_mapped_gets_another_tp(daemon, name):
    """XPU is stuck with NHD, and its pages are staged."""
    copy("save", [rank(shared=False)], daemon.socket, name)
    copy("load", [rank(shared=False, tp=(r, 4)) for r in range(4)], daemon.socket, name)


def test_more_ranks_than_heads(daemon, name):
    copy("save", [rank(heads=2, tp=(r, 4)) for r in range(4)], daemon.socket, name)
    copy("load", [rank(heads=2)], daemon.socket, name)


@pytest.mark.parametrize("turn", [1, 16])
@pytest.mark.parametrize(
    ("backend", "heads"), [("FLASHMLA", 1), ("TRITON_MLA", 1), ("FLASH_ATTN", 2)]
)
def test_context_parallel_ranks(daemon, name, backend, heads, turn):
    ranks = 4 // heads

    def split():
        places = [{"tp": (r, 4), "dcp": (r % ranks, ranks), "turn": turn} for r in range(4)]
        return [rank(backend, heads=heads, **place) for place in places]

    def whole():
        return [rank(backend, heads=heads)]

    for model, writer, reader in (name, split, whole), (f"{name}-back", whole, split):
        copy("save", writer(), daemon.socket, model)
        copy("load", reader(), daemon.socket, model)


def test_prefill_context_parallel_ranks(daemon, name):
    """With PCP2 x TP2, vLLM's DCP group is the two PCP ranks of each TP rank."""
    ranks = [rank(tp=(tp, 2), dcp=(pcp, 2)) for pcp in range(2) for tp in range(2)]
    copy("save", ranks, daemon.socket, name)
    copy("load", [rank()], daemon.socket, name)


@pytest.mark.parametrize("draft", ["mtp.layers.0.self_attn.attn", "model.layers.4.mtp_block.attn"])
def test_an_mtp_layer_on_the_last_stage(daemon, name, draft):
    layers = [*LAYERS.items(), (draft, 4)]
    stages = [rank(layers=dict(layers[:2])), rank(layers=dict(layers[2:]))]
    (group,) = copy("save", stages, daemon.socket, name).groups.values()
    assert group.layers == (0, 1, 2, 3, 4)
    copy("load", [rank(layers=dict(layers))], daemon.socket, name)


def test_two_caches_of_one_kind_in_a_layer(daemon, name):
    """As LongCat has them."""
    layers = {"model.layers.0.self_attn.0.attn": 0, "model.layers.0.self_attn.1.attn": 1}
    model = copy("save", [rank(layers=layers)], daemon.socket, name)
    assert list(model.groups) == ["kv-4x2x16-float32", "kv2-4x2x16-float32"]
    copy("load", [rank(layers=layers, tp=(r, 2)) for r in range(2)], daemon.socket, name)


def test_an_engine_with_k_and_v_apart_reads_the_same_blocks(daemon, name):
    """SGLang has a K and a V tensor for each layer, indexed by token. It needs nothing of vLLM."""
    copy("save", [rank(tp=(r, 2)) for r in range(2)], daemon.socket, name)
    group = kvd.Group(layers=4, kv_heads=4, head_dim=16, dtype=torch.float32)
    model = kvd.Model(name, block_tokens=128, groups={"kv-4x2x16-float32": group})
    pairs = [(torch.zeros(256, 1, 4, 16), torch.zeros(256, 1, 4, 16)) for _ in range(4)]
    with kvd.connect(daemon.socket) as client, client.attach(model, pairs, layout="BNHD") as cache:
        cache.get(model.keys(range(256)), range(256)).result()
    for layer, pair in enumerate(pairs):
        assert torch.equal(torch.cat(pair, dim=3)[:, 0], truth(layer, 4, 32)[:256])


def test_kv_scales_are_part_of_the_model():
    def model(*scales):
        spec = SimpleNamespace(kv_quant_mode=vllm_kv.KVQuantMode.FP8_PER_TENSOR)
        ranks = []
        for number, scale in enumerate(scales):
            layers = dict.fromkeys(LAYERS, SimpleNamespace(_k_scale_float=1, _v_scale_float=scale))
            notes = layer_notes([CacheGroup(dict.fromkeys(LAYERS, spec), 16)], layers)
            parts = [pages.part for pages in rank(tp=(number, len(scales))).pages]
            ranks.append(Rank(number, "node", parts, notes))
        return make_plan("model", ranks, Settings(), True).model

    assert model(0.5) != model(0.25)
    assert model(0.5) == model(0.25, 0.5)  # under TP, each rank has the largest of its own heads


@pytest.fixture
def on_cuda(monkeypatch):
    platform = SimpleNamespace(is_cuda=lambda: True)
    monkeypatch.setattr("kvd.connectors.vllm.worker.layout.current_platform", platform)


def resolved_layout(mla=False, hisparse=None):
    """What vLLM decides for an engine with kvd alone, and back ends that take any layout."""
    register()
    engine = SimpleNamespace(
        kv_transfer_config=KVTransferConfig(**kvd_config("s")),
        model_config=SimpleNamespace(use_mla=mla),
        attention_config=SimpleNamespace(hisparse_config=hisparse),
        cache_config=SimpleNamespace(kv_cache_layout=None, enable_extensible_kv_cache=True),
    )
    supported = [layout.name for layout in backends._DEFAULT_LAYOUT_PREFERENCE]
    return backends.resolve_kv_cache_layout(engine, [supported]).name


def test_kvd_asks_for_no_layout_without_an_nvidia_gpu():
    assert resolved_layout() == "LBNHC"


def test_kvd_asks_for_heads_first_but_not_of_latents_or_hisparse(on_cuda):
    assert resolved_layout() == "LBHNC"
    assert resolved_layout(mla=True) == resolved_layout(hisparse=object()) == "LBNHC"


@pytest.mark.parametrize("geometry", vllm_pages.DEFAULTS, ids=lambda geometry: geometry.name)
def test_the_benchmarks_pages_are_the_engines(on_cuda, geometry):
    dtype = {"bf16": torch.bfloat16, "fp8": torch.uint8}[geometry.dtype]
    engine = rank(
        "FLASHMLA" if geometry.mla else "FLASH_ATTN",
        resolved_layout(geometry.mla),
        heads=1 if geometry.mla else 8,
        block_size=CacheConfig.DEFAULT_BLOCK_SIZE,
        spec={"head_size": 576 if geometry.mla else 128, "dtype": dtype},
        shared=False,
        tp=(0, geometry.tp),
    )
    (real,) = engine.pages
    model = make_plan("model", [Rank(0, "node", [real.part], {})], Settings(), True).model
    real = Pages(model, None, real.part.shard, real.layout, real.tensors).layout
    made = geometry._replace(layers=4).pages(0, BLOCKS, lambda n: torch.empty(n, dtype=torch.uint8))
    assert (made.space.group, made.layout.region) == (real.space.group, real.region)
    assert made.layout.views[0][0][3:] == real.views[0][0][3:]


def test_kvd_leaves_the_layout_to_its_sibling(on_cuda):
    def layout(*connectors):
        config = KVTransferConfig(**multi_config(*connectors))
        engine = SimpleNamespace(
            kv_transfer_config=config, model_config=SimpleNamespace(use_mla=False)
        )
        return MultiConnector.get_required_kvcache_layout(engine)

    register()
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
    assert layout(kvd_config("s")) is None
    assert layout(kvd_config("s"), nixl) == layout(nixl) == "LBHNC"
    other = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    assert layout(kvd_config("s"), other) == "LBNHC"
    assert KvdConnector.get_required_kvcache_layout(SimpleNamespace(model_config=None)) is None
    assert Settings.of(None) == Settings()


@pytest.mark.parametrize(
    "settings", [{"sokcet": "x"}, {"socket": 3}, {"block_tokens": "128"}, {"timeout": 0}], ids=str
)
def test_bad_settings_are_named(settings):
    with pytest.raises(kvd.InvalidRequest, match=next(iter(settings))):
        Settings.of(SimpleNamespace(kv_connector_extra_config=settings))


def test_an_engine_with_a_refused_model_does_not_start(start_engine, daemon):
    config = kvd_config(daemon.socket)
    pooling = {"runner": "pooling", "pooler_config": PoolerConfig(seq_pooling_type="MEAN")}
    with (
        start_engine(config, **pooling) as engine,
        pytest.raises(RuntimeError, match="whose pooling"),
    ):
        engine.used_pages()
