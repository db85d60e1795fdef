"""Reads SGLang's device pools as kvd's groups."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

import kvd
from kvd.connectors.common.group_names import group_name
from kvd.connectors.sglang.settings import refuse
from kvd.geometry.model import dtype_name

# SGLang numbers the slots of these three apart.
Table = Literal["full", "window", "state"]


class Part(NamedTuple):
    """One rank's layers of one group, as `attach` takes them."""

    table: Table
    role: str
    fields: dict[str, Any]  # of the group, but for its layers
    shard: kvd.Shard
    layout: str
    tensors: list[Any]
    page_slots: int = 1

    @property
    def group(self) -> str:
        return group_name(self.role, kvd.Group(layers=1, **self.fields))


def read_pools(tree: Any, runner: Any, tp: tuple[int, int]) -> list[Part]:
    """This rank's parts. It refuses any pool that it does not know, subclasses too."""
    pool = tree.token_to_kv_pool_allocator.get_kvcache()
    tables: list[tuple[Table, Any, list[int]]]
    if type(pool) is SWAKVPool and len(tree.window_slots()) == 1:
        if type(runner.attn_backend).__name__ == "TorchNativeAttnBackend":
            refuse(
                "torch_native on a pool of sliding windows, which it reads at the wrong slots",
                "add --disable-hybrid-swa-memory",
            )
        layers = pool.layers_mapping
        tables = [
            ("full", pool.full_kv_pool, [n for n in layers if not layers[n][1]]),
            ("window", pool.swa_kv_pool, [n for n in layers if layers[n][1]]),
        ]
    elif type(pool) is HybridLinearKVPool:
        tables = [("full", pool.full_kv_pool, list(pool.full_attention_layer_id_mapping))]
    else:
        tables = [("full", pool, list(getattr(pool, "model_layer_ids", ())))]
    parts: list[Part] = []
    for table, rows, numbers in tables:
        if type(rows) not in (MHATokenToKVPool, MLATokenToKVPool):
            refuse(f"this model's cache, a {type(rows).__name__}")
        if numbers:
            window = _window(tree, runner.model_config) if table == "window" else None
            fields = {"dtype": dtype_name(rows.dtype), "window": window}
            shard = kvd.Shard(tp=tp, layers=_own(numbers, runner))
            parts += _read_rows(table, rows, fields, shard, runner.model_config)
    if tree.is_mamba_enabled:
        parts += _read_states(tree.req_to_token_pool.mamba_pool, tp)
    if len(tree.components) != len(tables) + tree.is_mamba_enabled or tree.request_mamba_only:
        refuse(f"this model's cache, a {type(pool).__name__} in a tree of {tree.tree_components}")
    return parts


def _own(numbers: list[int], runner: Any) -> list[int]:
    """A pool's layers, if the model has such. Numbers local to a stage would pose as another's."""
    attending = {m.layer_id for m in runner.model.modules() if isinstance(m, RadixAttention)}
    if not attending & set(numbers):
        refuse(f"a pool of the layers {numbers} in a model that attends in {sorted(attending)}")
    return numbers


def _window(tree: Any, model: Any) -> int:
    """The window as config.json has it. SGLang counts some without the token that attends."""
    written = getattr(model.hf_text_config, "sliding_window", None)
    return tree.sliding_window_size + (written == tree.sliding_window_size + 1)


def _read_rows(
    table: Table, pool: Any, fields: dict[str, Any], shard: kvd.Shard, model: Any
) -> Iterator[Part]:

    if getattr(pool, "is_quantized_kv_cache", False) or getattr(pool, "kv_scale_buffer", None):
        refuse("a KV type that keeps scales beside its pages", "choose another --kv-cache-dtype")
    size = pool.page_size

    def paged(buffers: Any) -> list[Any]:
        # fp8 is kept as uint8.
        typed = [buffer.view(pool.dtype) for buffer in buffers]
        if getattr(pool, "use_hnd", False):
            return typed
        return [rows[: len(rows) // size * size].unflatten(0, (-1, size)) for rows in typed]

    if type(pool) is MLATokenToKVPool:
        fields |= {"kv_heads": 1, "head_dim": pool.kv_cache_dim, "planes": 1}
        yield Part(table, "latent", fields, shard, "BNHD", paged(pool.kv_buffer), size)
        return
    if pool.kv_cache_layout not in ("nhd", "hnd"):
        refuse(f"the KV layout {pool.kv_cache_layout}", "choose the layout nhd")
    layout = "BHND" if pool.use_hnd else "BNHD"
    fields |= {"kv_heads": _all_heads(pool.head_num, shard.tp[1], table, model)}
    keys, values = paged(pool.k_buffer), paged(pool.v_buffer)
    if pool.head_dim == pool.v_head_dim:
        pairs = list(zip(keys, values, strict=True))
        yield Part(table, "kv", fields | {"head_dim": pool.head_dim}, shard, layout, pairs, size)
        return
    for role, rows in ("k", keys), ("v", values):
        plane = fields | {"head_dim": rows[0].shape[-1], "planes": 1}
        yield Part(table, role, plane, shard, layout, rows, size)


def _all_heads(own: int, ranks: int, table: Table, model: Any) -> int:
    """The KV heads of all ranks. One on each may be a replica, which only the model tells."""
    if own > 1 or ranks == 1:
        return own * ranks
    heads = model.get_swa_num_kv_heads(1) if table == "window" else model.get_total_num_kv_heads()
    if ranks % heads:
        refuse(f"a pool of one head on each of {ranks} ranks, in a model of {heads}")
    return heads


def _read_states(pool: Any, tp: tuple[int, int]) -> list[Part]:
    """A rank's state moves whole, as one head: so it is shared between engines of the same TP."""
    found: dict[str, dict[int, Any]] = {}
    for field, tensor, _, layer in pool._iter_transfer_state_entries():
        if layer not in pool.mamba_layer_ids or not tensor[0].is_contiguous():
            refuse(f"the recurrent state {field!r}")
        name = f"{field}-{'x'.join(map(str, tensor.shape[1:]))}-{dtype_name(tensor.dtype)}"
        while layer in found.setdefault(name, {}):  # a layer may have several of one shape
            name += "+"
        found[name][layer] = tensor.view(len(tensor), 1, -1)
    parts = []
    for name, layers in found.items():
        views = list(layers.values())
        fields = {"kv_heads": tp[1], "head_dim": views[0].shape[2], "planes": 1, "state": True}
        fields |= {"dtype": dtype_name(views[0].dtype), "encoding": f"sglang-{name}"}
        shard = kvd.Shard(tp=tp, layers=list(layers))
        parts.append(Part("state", "state", fields, shard, "BHD", views))
    return parts
