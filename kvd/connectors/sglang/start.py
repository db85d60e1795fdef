"""Builds a rank's cache. The ranks join their parts into one `kvd.Model`, however they split it."""

import secrets
from typing import Any, NamedTuple

import torch.distributed as dist
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.runtime_context import get_parallel, mamba_cache_chunk_size

import kvd
from kvd.connectors.common.block_size import block_tokens_for
from kvd.connectors.common.digests import digest
from kvd.connectors.common.leases import Leases
from kvd.connectors.common.logs import log, send_logs_to
from kvd.connectors.common.nodes import node_name
from kvd.connectors.sglang import hooks
from kvd.connectors.sglang.agreement import Agreement
from kvd.connectors.sglang.cache import KvdRadixCache
from kvd.connectors.sglang.copies import Copier
from kvd.connectors.sglang.identity.keys import Keys
from kvd.connectors.sglang.identity.model_name import model_name
from kvd.connectors.sglang.pools import Part, read_pools
from kvd.connectors.sglang.settings import Settings, check_engine, refuse
from kvd.connectors.sglang.tally import Tally


class Rank(NamedTuple):
    number: int
    replica: int  # data-parallel attention has a scheduler for each
    node: str
    name: str
    parts: list[Part]  # without their tensors


def build_cache(context: Any, started_ns: int) -> KvdRadixCache:
    send_logs_to("sglang.kvd")
    settings, args = Settings.from_environment(), resolved_view(context.server_args)
    check_engine(args, context.model_config)
    if context.disable_radix_cache:
        refuse("a model for which SGLang turns its radix cache off")
    if context.is_hybrid_swa and context.full_tokens_per_layer == 0:
        refuse("a pool of sliding-window layers alone", "add --disable-hybrid-swa-memory")
    tree = create_unified_radix_cache(context, cache_class=KvdRadixCache)
    runner, parallel = context.tp_worker.model_runner, get_parallel()
    if runner.prefill_aware_swa:
        refuse("a model whose KV depends on where the prompt ends")
    if args.strip_thinking_cache and tree.is_mamba_enabled and not tree.enable_mamba_extra_buffer:
        refuse(
            "--strip-thinking-cache, which files an answer's recurrent state under its prompt",
            "leave it out, or choose --mamba-radix-cache-strategy extra_buffer",
        )
    parts = read_pools(tree, runner, (parallel.attn_tp_rank, parallel.attn_tp_size))

    launch = _from_all(secrets.token_hex(16))[0]
    name = model_name(args, runner, settings, started_ns, launch)
    bare = [part._replace(tensors=[]) for part in parts]
    me = Rank(dist.get_rank(), parallel.attn_dp_rank, node_name(settings.socket), name.name, bare)
    everyone = _from_all(me)
    ranks = [rank for rank in everyone if rank.replica == me.replica]
    model = _model(ranks, _block_tokens(tree, settings))
    log.info(
        "kvd: model %s, in blocks of %d tokens, with the groups %s. Engines share if they log the "
        "same model, block size and groups",
        model.name,
        model.block_tokens,
        ", ".join(f"{key} (layers: {len(group.layers)})" for key, group in model.groups.items()),
    )

    keys = Keys(model, args, launch)
    for adapter in args.lora_paths or ():
        keys.add_adapter(adapter, started_ns)
    lag = tree.pp_sync_window if tree.pp_size > 1 else 0
    agreement = Agreement(_group(everyone) if len(ranks) > 1 else None, lag)
    leases, copier = _leases(me, ranks, model, settings), Copier(settings, model, parts, runner)
    tally = Tally(model)
    if leases:
        tally.report(settings, args, name, me.number, counts=me.number == ranks[0].number)
    tree.connect(model, keys, agreement, leases, copier, tally, settings.timeout)
    hooks.install(tree, args)
    return tree


def _from_all(value: Any) -> list[Any]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, group=get_parallel().world_group.cpu_group)
    return values


def _group(everyone: list[Rank]) -> Any:
    """A group of this scheduler's ranks for kvd alone, so that its votes may be late."""
    replicas = sorted({rank.replica for rank in everyone})
    members = [[rank.number for rank in everyone if rank.replica == one] for one in replicas]
    return dist.new_subgroups_by_enumeration(members, backend="gloo")[0]


def _block_tokens(tree: Any, settings: Settings) -> int:
    if tree.is_mamba_enabled:
        # SGLang keeps few states, at multiples of this: a coarser grid would miss them.
        sizes = [tree.page_size, mamba_cache_chunk_size()]
        return block_tokens_for(sizes, settings.block_tokens or 1)
    return block_tokens_for([tree.page_size], settings.block_tokens)


def _model(ranks: list[Rank], block_tokens: int) -> kvd.Model:
    name, names = ranks[0].name, [rank.name for rank in ranks]
    if len(set(names)) > 1:
        log.warning("kvd: this engine's nodes have different weights or settings; make them agree")
        name += f"#{digest(names).hex()[:16]}"
    parts = [part for rank in ranks for part in rank.parts]
    groups = {}
    for group, fields in sorted({part.group: part.fields for part in parts}.items()):
        layers = {n for part in parts if part.group == group for n in part.shard.layers or ()}
        groups[group] = kvd.Group(layers=sorted(layers), **fields)
    return kvd.Model(name, block_tokens=block_tokens, groups=groups)


def _leases(me: Rank, ranks: list[Rank], model: kvd.Model, settings: Settings) -> Leases | None:
    here = [rank for rank in ranks if rank.node == me.node]
    if here[0].number != me.number:
        return None
    shards = list(dict.fromkeys(part.shard for rank in here for part in rank.parts))
    return Leases(settings.socket, settings.timeout, model, None if here == ranks else shards)
