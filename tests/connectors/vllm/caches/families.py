"""The caches of models that need a GPU: vLLM's own layer classes, with the real models' widths.

Each has only a few of its layers, one of every type. A layer's `cells` say where its kernels keep a
row's bytes, as [page, head, row, ...] views. `all_heads` is 0 if every rank has the same.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple
from unittest.mock import MagicMock

import pytest
import torch
import vllm.models
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention import chunked_local_attention as chunked
from vllm.model_executor.layers.attention import static_sink_attention as sinks
from vllm.model_executor.layers.attention.rswa_attention import RSWAAttention
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.models import extract_hidden_states as hidden
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.deepseek_v4 import attention as v4
from vllm.models.deepseek_v4 import compressor as v4_compressor
from vllm.models.deepseek_v4 import sparse_mla as v4_backends
from vllm.models.deepseek_v41 import attention as v41
from vllm.models.deepseek_v41 import compressor as v41_compressor
from vllm.models.deepseek_v41 import sparse_mla as v41_backends
from vllm.models.kimi_k3.common.dsa_cache import KimiK3IndexerCache
from vllm.models.kimi_k3.nvidia.dspark_mla import K3DSparkAttention
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend
from vllm.v1.attention.backends.flash_attn_diffkv import FlashAttentionDiffKVBackend
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend
from vllm.v1.attention.backends.rocm_attn import RocmAttentionBackend
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.backends.turboquant_attn import TurboQuantAttentionBackend
from vllm.v1.attention.ops.paged_attn import PagedAttention

with pytest.MonkeyPatch.context() as patch:
    # FlashInfer's kernels are not installed, nor what the rest of GLM's package needs for images.
    for module in "", ".decode", ".prefill", ".utils":
        patch.setitem(sys.modules, f"flashinfer{module}", MagicMock())
    package = ModuleType("vllm.models.glm5next")
    package.__path__ = [str(Path(vllm.models.__file__).parent / "glm5next")]
    patch.setitem(sys.modules, package.__name__, package)
    flashinfer = importlib.import_module("vllm.v1.attention.backends.flashinfer")
    glm = importlib.import_module("vllm.models.glm5next.common.attention")


class Family(NamedTuple):
    layer: Callable  # of vLLM's configuration, a layer's number and its name; yields its caches
    layers: int = 2
    kv_heads: int = 1
    kv_dtype: str = "auto"
    block_size: int = 64
    blocks: int = 100

    def build(self, config, numbers):
        for number in numbers:
            yield from self.layer(config, number, f"model.layers.{number}.attn")


def rows(pages):
    return [pages]


def values_then_scales(width):
    """A page has `width` bytes of each row, and then the rest of each."""

    def cells(pages):
        count = pages.shape[2]
        parts = pages.view(len(pages), 1, -1).tensor_split([count * width], dim=2)
        return [part.unflatten(2, (count, -1)) for part in parts]

    return cells


def nvfp4(pages):
    heads = pages.shape[1] // 2
    codes, scales, order = flashinfer._nvfp4_kv_views(pages, heads)
    views = [view.view(torch.uint8) for view in (*codes, *scales)]
    return views if order == "HND" else [view.transpose(1, 2) for view in views]


def rocm(pages):
    heads = pages.shape[3] // 256
    k, v = PagedAttention.split_kv_cache(pages.view(torch.bfloat16).transpose(0, 1), heads, 128)
    return [k.transpose(2, 3).view(torch.uint8), v[..., None].transpose(2, 3).view(torch.uint8)]


def described(layer, cells=rows, all_heads=0, **facts):
    vars(layer).update({"cells": cells, "all_heads": all_heads, "last_rows": 0} | facts)
    return layer


def bare(cls, backend=None, **attributes):
    """A layer without its weights and kernels."""
    cls = type(cls.__name__, (cls,), {})
    cls.__abstractmethods__ = frozenset()
    layer = cls.__new__(cls)
    torch.nn.Module.__init__(layer)
    if backend:
        attributes |= {"attn_backend": backend, "backend_cls": backend}
    return described(layer, **attributes)


def attention(config, name, cls=Attention, backend=FlashAttentionBackend, **changes):
    heads, kv_dtype = config.model_config.get_total_num_kv_heads(), config.cache_config.cache_dtype
    attributes = {
        "all_heads": heads,
        "num_kv_heads": max(heads // config.parallel_config.tensor_parallel_size, 1),
        "num_heads": 64 // config.parallel_config.tensor_parallel_size,
        "head_size": 128,
        "head_size_v": 128,
        "kv_cache_dtype": kv_dtype,
        "kv_cache_torch_dtype": torch.bfloat16 if kv_dtype == "auto" else torch.uint8,
        "attn_type": "decoder",
        "sliding_window": None,
        "layer_name": name,
    }
    return bare(cls, backend, **attributes | changes)


def dense(config, number, name, **changes):
    yield name, attention(config, name, **changes)


def latent(config, cls=MLAAttention, backend=FlashMLASparseBackend, width=576):
    return bare(
        cls,
        backend,
        head_size=width,
        kv_cache_dtype=config.cache_config.cache_dtype,
        impl=SimpleNamespace(get_fp8_ds_mla_row_bytes=lambda: 656),
        sliding_window=None,
        topk_buffer_width=256,
        indexer=True,
    )


def indexer(config, name, cls=DeepseekV32IndexerCache, **arguments):
    """128 values of fp8 and a scale."""
    name, cache = f"{name}.indexer.k_cache", config.cache_config
    layer = cls(head_dim=132, dtype=torch.uint8, prefix=name, cache_config=cache, **arguments)
    return name, described(layer, values_then_scales(128))


def deepseek_v32(config, number, name):
    yield name, latent(config)
    yield indexer(config, name)


def glm5(config, number, name):
    """Some layers use an earlier one's choice of tokens, and have no indexer."""
    yield name, latent(config)
    if number % 4 == 0:
        yield indexer(config, name)


def window(config, name, last_rows=0, **arguments):
    name = f"{name}.swa_cache"
    layer = DeepseekV4SWACache(512, 128, torch.uint8, name, config.cache_config, **arguments)
    return name, described(layer, values_then_scales(576), last_rows=last_rows)


def compressed(cls, backend, ratio, **attributes):
    fields = {"compress_ratio": ratio, "head_dim": 512, "kv_cache_dtype": "fp8_ds_mla"}
    return bare(cls, backend, cells=values_then_scales(576), **fields | attributes)


def deepseek_v4(config, number, name):
    ratio = (0, 4, 128, 4)[number]
    yield window(config, name)
    if ratio:
        yield name, compressed(v4.DeepseekV4Attention, v4_backends.DeepseekV4FlashMLABackend, ratio)
    states = {4: {name: 2048, f"{name}.indexer": 512}, 128: {name: 1024}}.get(ratio, {})
    for owner, width in states.items():
        own = f"{owner}.compressor.state_cache"
        yield own, described(v4_compressor.CompressorStateCache(width, torch.float32, ratio, own))
    if ratio == 4:
        yield indexer(config, name, v4.DeepseekV4IndexerCache, compress_ratio=4)


def v41_latent(ratio):
    sizes = {"compressed_bytes_per_token": 584, "kv_page_alignment": 576, "is_kv_source": True}
    backend = v41_backends.DeepseekV4FlashMLABackend
    return compressed(v41.DeepseekV4Attention, backend, ratio, **sizes)


def deepseek_v41(config, number, name):
    """The last layer has only a window, and computes only the last rows of each step."""
    ratio = (2, 1, 0)[number]
    yield window(config, name, 0 if ratio else 128, block_size=32, bounded_replay=True)
    if ratio:
        yield name, v41_latent(ratio)
        yield indexer(config, name, v41.DeepseekV4IndexerCache, compress_ratio=ratio)
    if ratio > 1:
        own = f"{name}.compressor.state_cache"
        ring = v41_compressor.CompressorStateCache(1024, torch.float32, own)
        yield own, described(ring, pool=ratio)


def delta_net(config, heads):
    """Kimi's recurrent layer: three rows of q, k and v for its convolution, and then its state."""
    tp = config.parallel_config.tensor_parallel_size
    own = heads // tp

    def cells(pages):
        conv, state = pages[:, 0, 0].tensor_split([3 * 3 * own * 256], dim=1)
        conv = conv.unflatten(1, (3, 3, own, 1, 256)).permute(0, 3, 4, 1, 2, 5)
        return [conv, state.unflatten(1, (own, 1, -1))]

    sizes = {"tp_size": tp, "num_heads": heads, "head_dim": 128, "conv_size": 4, "num_spec": 0}
    configs = {"model_config": config.model_config, "cache_config": config.cache_config}
    return bare(KimiGatedDeltaNetAttention, cells=cells, all_heads=heads, **sizes, **configs)


def glm5_next(config, number, name):
    if number % 2 == 0:
        yield name, delta_net(config, 64)
        return
    yield name, latent(config, width=512)
    yield indexer(config, name, glm.Glm5NextIndexerCache, index_kpool=4)
    own, sizes = f"{name}.indexer.tail_cache", {"head_dim": 128, "index_kpool": 4}
    tail = glm.Glm5NextTailCache(
        dtype=torch.bfloat16, prefix=own, cache_config=config.cache_config, **sizes
    )
    yield own, described(tail, pool=4)


def kimi_k3(config, number, name):
    if number % 2 == 0:
        yield name, delta_net(config, 96)
        return
    yield name, latent(config, MultiHeadLatentAttention)
    yield indexer(config, name, KimiK3IndexerCache)
    if number == 3:
        yield "model.layers.4.attn", latent(config, K3DSparkAttention, TritonMLABackend)


def llama4(config, number, name):
    if number % 4 == 3:
        yield name, attention(config, name)
        return
    backend = chunked.create_chunked_local_attention_backend(FlashAttentionBackend, 512)
    cls = chunked.ChunkedLocalAttention
    yield name, attention(config, name, cls, backend, attention_chunk_size=512)


def pangu(config, number, name):
    backend = sinks.create_static_sink_attention_backend(FlashAttentionDiffKVBackend, 128)
    cls = sinks.StaticSinkAttention
    yield name, attention(config, name, cls, backend, sink_len=128, head_size=192)


def with_drafter(config, number, name):
    yield name, attention(config, name)
    if number == 1:
        name = "model.layers.2.attn"
        layer = attention(config, name, sliding_window=256, is_draft_layer=True)
        drafting = SimpleNamespace(
            cache_config=config.cache_config,
            speculative_config=MagicMock(),
            num_speculative_tokens=7,
            num_lookahead_tokens=8,
            max_concurrent_batches=config.max_concurrent_batches,
        )
        layer.get_kv_cache_config = lambda _: Attention.get_kv_cache_config(layer, drafting)
        yield name, layer


def with_hidden_states(config, number, name):
    yield name, attention(config, name)
    if number == 1:
        sizes = {"num_heads": 3, "head_size": 4096, "kv_cache_torch_dtype": torch.bfloat16}
        cls, backend = hidden.CacheOnlyAttentionLayer, hidden.CacheOnlyAttentionBackend
        yield "cache_only_layers.2", bare(cls, backend, **sizes)


def qwen3(kv_dtype="auto", **changes):
    return Family(partial(dense, **changes), kv_heads=8, kv_dtype=kv_dtype)


FAMILIES = {
    "DeepSeek-V3.2": Family(deepseek_v32, 4, kv_dtype="fp8_ds_mla"),
    "GLM-5": Family(glm5, 6),
    "DeepSeek-V4": Family(deepseek_v4, 4, kv_dtype="fp8_ds_mla", block_size=256, blocks=1500),
    "DeepSeek-V4.1": Family(deepseek_v41, 3, kv_dtype="fp8_ds_mla", block_size=128, blocks=400),
    "GLM5-Next": Family(glm5_next, 4, block_size=256),
    "Kimi-K3": Family(kimi_k3, 4, block_size=256),
    "Llama-4": Family(llama4, 4, kv_heads=8, blocks=200),
    "NVFP4": qwen3("nvfp4", backend=flashinfer.FlashInferBackend, cells=nvfp4),
    "TurboQuant": qwen3("turboquant_k8v4", backend=TurboQuantAttentionBackend),
    "inline-scales": qwen3("int8_per_token_head", backend=TritonAttentionBackend),
    "ROCm": qwen3(backend=RocmAttentionBackend, cells=rocm),
    "sinks": Family(pangu, kv_heads=4),
    "R-SWA": qwen3(cls=RSWAAttention, _rswa_window=128),
    "DFlash": Family(with_drafter, kv_heads=8),
    "hidden-states": Family(with_hidden_states, kv_heads=8, blocks=1500),
}
