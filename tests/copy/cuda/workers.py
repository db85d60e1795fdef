"""Workers whose pages are as large as a real model's."""

import functools

import torch

import kvd
from tests import oracle


def llama(name, layers=2):
    """A block of a layer is 64 KiB."""
    return kvd.Model(
        name, block_tokens=16, layers=layers, kv_heads=8, head_dim=64, dtype=torch.int32
    )


@functools.lru_cache(4)
def llama_kv(blocks, layers=2, seed=0):
    shape = (layers, 2, 16 * blocks, 8, 64)
    return torch.arange(seed, seed + torch.Size(shape).numel(), dtype=torch.int32).view(shape)


def filled(name, blocks=4, layout="KBNHD", spare=3, **more):
    """A worker, and the keys, pages and KV that it holds."""
    worker, kv = (
        oracle.Worker(llama(name), layout, page_count=blocks + spare, **more),
        llama_kv(blocks),
    )
    pages = worker.pick_pages(16 * blocks)
    worker.fill(kv, pages)
    return worker, worker.model.keys(range(16 * blocks)), pages, kv


def works(cache, worker, keys, pages, kv):
    cache.put(keys, pages).result(60)
    worker.blank()
    cache.get(keys, pages).result(60)
    return worker.holds(kv, pages)
