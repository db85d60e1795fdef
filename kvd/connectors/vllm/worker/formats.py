"""How the pages of each attention back end lie: as plain rows, or in an order of its own."""

import re
from typing import Any, NamedTuple

import torch
import vllm
from vllm.platforms import current_platform

from kvd.connectors.vllm.compat import cpu_kernel
from kvd.connectors.vllm.messages import Kind
from kvd.connectors.vllm.settings import Uncacheable
from kvd.connectors.vllm.worker.rows import read_rows

# Back ends are listed by class, since `get_name()` is not unique.
# Their [B, H, N, C] tensor means what it says: a row of C elements is one token of one head, be it
# K then V, or a latent, with or without inline scales.
ROW_BACKENDS = {
    "AiterFlashAttentionBackend",
    "AiterMLABackend",
    "AiterTritonMLABackend",
    "CPUMLABackend",
    "CacheOnlyAttentionBackend",
    "CutlassMLABackend",
    "FlashAttentionBackend",
    "FlashAttentionDiffKVBackend",
    "FlashAttnMLABackend",
    "FlashInferBackend",
    "FlashInferMLABackend",
    "FlashMLABackend",
    "FlexAttentionBackend",
    "KimiK3KvBalancedMLABackend",
    "RocmAiterUnifiedAttentionBackend",
    "TokenspeedMLABackend",
    "TritonAttentionBackend",
    "TritonAttentionDiffKVBackend",
    "TritonFlashAttentionBackend",
    "TritonFlashInferBackend",
    "TritonMLABackend",
    "XPUFlashAttnMLABackend",
}
# Every TP rank holds the same pages, which only look like rows: most have all values, then all
# scales. By the role of their groups.
REPLICATED_BACKENDS = {
    "latent": {
        "AmpereSWABackend",
        "AmpereSparseMLABackend",
        "DeepseekSparseSWABackend",
        "DeepseekSparseSWAFlashInferBackend",
        "DeepseekSparseSWAFlashMLABackend",
        "DeepseekV41ROCMAiterMLASparseBackend",
        "DeepseekV41ROCMAiterSparseSWABackend",
        "DeepseekV4CPUSparseBackend",
        "DeepseekV4FlashInferMLASparseBackend",
        "DeepseekV4FlashMLABackend",
        "DeepseekV4ROCMAiterMLASparseBackend",
        "DeepseekV4SparseMLABackend",
        "DeepseekV4XPUSparseBackend",
        "FlashAttnMLASparseBackend",
        "FlashAttnMLASparseFA4Backend",
        "FlashInferMLASparseSM120Backend",
        "FlashInferMLASparseSM90Backend",
        "FlashInferMLASparseTRTLLMBackend",
        "FlashMLAMegaAttnBackend",
        "FlashMLASparseBackend",
        "HopperSWABackend",
        "ROCMAiterMLASparseBackend",
        "XPUMLASparseBackend",
    },
    "indexer": {
        "AmpereIndexerBackend",
        "CandidateIndexerBackend",
        "DeepseekV32IndexerBackend",
        "DeepseekV41IndexerBackend",
        "DeepseekV41RocmMxfp4IndexerBackend",
        "DeepseekV41SparseIndexerBackend",
        "DeepseekV4CPUIndexerBackend",
        "DeepseekV4IndexerBackend",
        "DeepseekV4RocmMxfp4IndexerBackend",
        "Glm5NextIndexerBackend",
        "HopperIndexerBackend",
        "KimiK3IndexerBackend",
        "KpoolTailBackend",
    },
    "compressor": {"CompressorBackend"},
}
# The page types that kvd knows, by the role of their rows.
SPECS = {
    "AttentionSpec": "kv",
    "FullAttentionSpec": "kv",
    "HiddenStateCacheSpec": "hidden",
    "MLAAttentionSpec": "latent",
    "SelfAddressedMLASpec": "latent",
}


class Place(NamedTuple):
    """What of a rank's place shapes the pages of one table."""

    tp: tuple[int, int]
    kv_heads: int  # a multiple of every layer's
    dcp: tuple[int, int]  # (0, 1) unless DCP deals out the table's tokens
    interleave: int
    stages: int


class View(NamedTuple):
    """A layer's pages, or a part of each, as `attach` takes them."""

    kind: Kind
    layout: str
    tensor: Any
    tp: tuple[int, int]
    page_tokens: int
    is_numbers: bool = True  # each element is one number, so `verify` can compare it
    unknown: str = ""  # what kvd does not know about it
    page: int = 0  # which of its state's pages it is


def read_attention(spec: Any, tensor: torch.Tensor, layer: Any, place: Place) -> list[View]:
    """The views that make up an attention layer's pages. `layer` is vLLM's module."""
    tensor = _with_heads(spec, tensor)
    if getattr(getattr(layer, "impl", None), "_shuffle_kv_layout", False):
        raise Uncacheable("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT scatters this back end's pages")
    backend, role = backend_name(layer), SPECS.get(type(spec).__name__)
    tokens = _page_tokens(spec, tensor)
    if role and tokens == tensor.shape[2] and not _is_spread(tensor, layer):
        if spec.num_head_slots is None and tensor.shape[1] == spec.num_kv_heads:
            if backend in ROW_BACKENDS:
                return [_rows(spec, tensor, layer, place)]
            if backend == "CPUAttentionBackend":
                return [_cpu(spec, tensor, layer, place)]
        if role == "kv" and (packed := _packed_by_head(spec, tensor, layer, place)):
            return packed
    view = _whole(spec, tensor, layer, place)
    layout, pages, planes, dim = _spread(view.tensor, tokens)
    kind = view.kind._replace(head_dim=dim, planes=planes)
    return [view._replace(kind=kind, layout=layout, tensor=pages, page_tokens=tokens)]


def read_state_page(spec: Any, tensor: torch.Tensor, layer: Any, place: Place) -> View:
    """An attention layer's block, to be stored as a state is."""
    tensor = _with_heads(spec, tensor)
    if tensor.shape[2] != spec.num_states:
        raise Uncacheable(f"{backend_name(layer)} splits a ring or a replayed window into pages")
    view = _whole(spec, tensor, layer, place)
    if view.unknown and place.dcp[1] > 1:
        raise Uncacheable(f"kvd does not know how DCP splits the pages of {backend_name(layer)}")
    if view.unknown:
        return view._replace(kind=view.kind._replace(state=True))
    # A state has no tokens to deal out, so each DCP rank's bytes count as heads of its own.
    kind = view.kind._replace(state=True, kv_heads=view.kind.kv_heads * place.dcp[1])
    return view._replace(kind=kind, tp=place.dcp)


def backend_name(layer: Any) -> str:
    """The class's name, after its module's if it is a plugin's: those reuse vLLM's names."""
    backend = layer.get_attn_backend()
    # Chunks and sinks subclass a back end, and leave its pages as they are.
    name = re.sub(r"^(ChunkedLocalAttention_\d+|StaticSink)_", "", backend.__name__)
    module = next((c for c in backend.__mro__ if c.__name__ == name), backend).__module__
    return name if module.partition(".")[0] == "vllm" else f"{module}.{name}"


def _with_heads(spec: Any, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim not in (3, 4):
        shape = tuple(tensor.shape)
        raise Uncacheable(f"{type(spec).__name__} lays out its own pages, in a tensor of {shape}")
    return tensor.unsqueeze(1) if tensor.ndim == 3 else tensor  # older versions' latents have none


def _page_tokens(spec: Any, tensor: torch.Tensor) -> int:
    """The tokens that one of the kernel's pages stands for. A row may stand for several."""
    per_row = getattr(spec, "tokens_per_state", 1)
    tokens = tensor.shape[2] * per_row if per_row > 0 else spec.block_size
    if not tokens or tokens % 1 or spec.block_size % tokens:
        raise Uncacheable(f"pages of {tokens} tokens do not fill blocks of {spec.block_size}")
    return int(tokens)


def _rows(spec: Any, tensor: torch.Tensor, layer: Any, place: Place) -> View:
    role = SPECS[type(spec).__name__]
    is_plain = getattr(spec, "state_content_bytes", None) is None
    if is_plain and tensor.dtype == torch.uint8 and spec.kv_quant_mode.name == "FP8_PER_TENSOR":
        is_e5m2 = getattr(layer, "kv_cache_dtype", None) == "fp8_e5m2"
        tensor = tensor.view(torch.float8_e5m2 if is_e5m2 else current_platform.fp8_dtype())
    rows = read_rows(tensor, role == "kv" and is_plain and tensor.shape[3] == 2 * spec.head_size)
    heads, tp = _all_heads(spec, place), place.tp
    if role == "hidden":  # its heads are layers of the model, and every rank has them all
        heads, tp = spec.num_kv_heads, (0, 1)
    kind = Kind(heads, rows.head_dim, _dtype(tensor), rows.planes, role=role)
    return View(kind, rows.layout, rows.tensor, tp, tensor.shape[2])


def _cpu(spec: Any, tensor: torch.Tensor, layer: Any, place: Place) -> View:
    """Whatever its shape says, a (page, head) of the CPU kernel is all of K, then all of V."""
    pages, heads, tokens, row = tensor.shape
    kind, isa = Kind(_all_heads(spec, place), row, _dtype(tensor)), cpu_kernel(layer, tensor)
    if isa != "vec" or tensor.element_size() == 1:
        kind = kind._replace(encoding=f"vllm-cpu-{isa}-{tokens}")
        return View(kind, "BHND", tensor, place.tp, tokens)
    k, v = tensor.view(pages, heads, 2, tokens * row // 2).unbind(2)
    pair = k.unflatten(2, (row // 2, tokens)).transpose(2, 3), v.unflatten(2, (tokens, row // 2))
    return View(kind._replace(head_dim=row // 2, planes=2), "BHND", pair, place.tp, tokens)


def _packed_by_head(spec: Any, tensor: torch.Tensor, layer: Any, place: Place) -> list[View]:
    """Views in which each head's bytes are its own, if kvd knows where those lie."""
    backend, (pages, slots, tokens, _) = backend_name(layer), tensor.shape
    heads, parts, order = spec.num_kv_heads, {}, "HN"
    if backend == "FlashInferBackend" and spec.kv_quant_mode.is_nvfp4 and slots == 2 * heads:
        order = "HN" if tensor[0].is_contiguous() else "NH"
        dense = tensor if order == "HN" else tensor.transpose(1, 2)
        if dense[0].is_contiguous():
            # For K, then V: all heads' codes, then all heads' scales, of which 16 codes have one.
            sides = dense.view(pages, 2, -1)
            codes, scales = sides.tensor_split([sides.shape[2] * 8 // 9], dim=2)
            parts = {"codes": codes, "scales": scales}
    elif backend == "RocmAttentionBackend" and slots == 2 and tensor[0, 0].is_contiguous():
        parts = {"kv": tensor.view(pages, 2, -1)}
    shape = (heads, tokens, -1) if order == "HN" else (tokens, heads, -1)
    views = [(role, f"BK{order}D", sides.unflatten(2, shape)) for role, sides in parts.items()]
    if backend == "TurboQuantAttentionBackend" and slots == heads:
        # On ROCm, a page may have all heads' codes, then all their norms.
        views = [] if current_platform.is_rocm() else [("kv", "BHND", tensor)]
    encoding = _encoding(spec, layer, place, f"{tokens}-{order.lower()}")
    found = []
    for role, layout, view in views:
        planes, dim = 1 + ("K" in layout), view.shape[-1]
        kind = Kind(_all_heads(spec, place), dim, _dtype(view), planes, encoding=encoding)
        found.append(View(kind._replace(role=role), layout, view, place.tp, tokens, False))
    return found


def _kernel_pages(tensor: torch.Tensor, layer: Any) -> tuple[int, int] | None:
    """The rows and the stride in bytes of the pages that the layer's kernels see in each of these.

    Only where layers interleave does vLLM give a connector other pages than the layer.
    """
    own = getattr(layer, "kv_cache", None)
    if not isinstance(own, torch.Tensor) or own.ndim < 3 or len(own) <= len(tensor):
        return None
    return own.shape[-2], own.stride(0) * own.element_size()


def _is_spread(tensor: torch.Tensor, layer: Any) -> bool:
    """Whether a page's padding lies between its kernel pages, and so moves its rows."""
    rows, stride = _kernel_pages(tensor, layer) or (0, 0)
    return stride != rows * tensor.shape[3] * tensor.element_size()


def _whole(spec: Any, tensor: torch.Tensor, layer: Any, place: Place) -> View:
    """A page as [B, H, bytes], where H is 1 unless the layout keeps a page's heads apart."""
    backend, shape = backend_name(layer), "x".join(map(str, tensor.shape[1:]))
    tensor = tensor.view(torch.uint8)
    if kernel := _kernel_pages(tensor, layer):
        rows, stride = kernel
        size = tensor.shape[2] // rows * stride
        tensor = tensor.as_strided((len(tensor), 1, 1, size), (tensor.stride(0), size, size, 1))
        shape += f"-in{rows}x{stride}"
    if min(tensor.shape[1:3]) > 1 and tensor.stride(1) < tensor.stride(2):
        tensor, shape = tensor.transpose(1, 2), f"{shape}-nhd"
    if not tensor[0, 0].is_contiguous():
        raise Uncacheable(f"{backend}'s pages have the strides {tensor.stride()}")
    pages = tensor.view(len(tensor), 1 if tensor[0].is_contiguous() else tensor.shape[1], -1)
    _, heads, size = pages.shape
    encoding = _encoding(spec, layer, place, shape)
    role = next((r for r, backends in REPLICATED_BACKENDS.items() if backend in backends), None)
    is_known = type(spec).__name__ in SPECS
    if backend in ROW_BACKENDS and SPECS.get(type(spec).__name__) == "latent":
        role = "latent"
    if role and is_known:
        kind = Kind(heads, size, "uint8", encoding=encoding, role=role)
        return View(kind, "BHD", pages, place.tp if heads == 1 else (0, 1), 1, False)
    # Nothing says which ranks hold the same, so each rank's bytes count as heads of its own.
    encoding += f"-{type(spec).__name__}-{vllm.__version__}-tp{place.tp[1]}-pp{place.stages}"
    kind = Kind(heads * place.tp[1], size, "uint8", encoding=encoding, role="pages")
    unknown = f"how {backend} packs these pages" if is_known else type(spec).__name__
    return View(kind, "BHD", pages, place.tp, 1, False, unknown)


def _spread(pages: torch.Tensor, tokens: int) -> tuple[str, Any, int, int]:
    """Deals [B, H, bytes] out to a page's tokens. Returns layout, tensor, planes and head_dim.

    Compressed pages need not divide evenly. They are then two planes, one from each end, which
    overlap in the middle.
    """
    size = pages.shape[2]
    if size % tokens == 0:
        return "BHND", pages.unflatten(2, (tokens, -1)), 1, size // tokens
    if size < tokens:
        raise Uncacheable(f"a page of {tokens} tokens has only {size} bytes")
    dim = -(-size // (2 * tokens))
    ends = pages[..., : dim * tokens], pages[..., -dim * tokens :]
    return "BHND", tuple(end.unflatten(2, (tokens, dim)) for end in ends), 2, dim


def _encoding(spec: Any, layer: Any, place: Place, shape: str) -> str:
    """All that decides the inner order of a packed page."""
    mode = getattr(getattr(spec, "kv_quant_mode", None), "name", "NONE")
    # Some generations of GPU swizzle scales, round them another way, or have another fp8.
    # AMD's gfx942 and gfx950 differ only in the minor number.
    capability = current_platform.get_device_capability() or ()
    gpu = "".join(map(str, capability[: 1 + current_platform.is_rocm()]))
    words = [
        f"vllm-{current_platform.device_name}{gpu}",
        backend_name(layer).removesuffix("Backend"),
        getattr(spec, "cache_dtype_str", None) or mode.lower(),
        str(getattr(spec, "dtype", "")).removeprefix("torch."),
        shape,
        "shuffled" if getattr(layer, "uses_shuffled_layout", False) else "",
        f"dcp{place.dcp[1]}x{place.interleave}" if place.dcp[1] > 1 else "",
    ]
    return "-".join(filter(None, words))


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _all_heads(spec: Any, place: Place) -> int:
    """A layer's KV heads on all ranks.

    A rank with a single head may be a replica. Counting too many costs space, never bytes.
    """
    ranks = place.tp[1]
    if spec.num_kv_heads > 1:
        return spec.num_kv_heads * ranks
    heads = 1 if SPECS[type(spec).__name__] == "latent" else place.kv_heads
    return heads if ranks % heads == 0 else ranks
