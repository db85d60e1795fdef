"""Makes a daemon's pool one that declines the tails of long new prompts."""

import itertools

import torch

import kvd

_numbers = itertools.count()


def crowd(daemon):
    """Fills the pool with 128 blocks that keep coming, among prompts that never do."""
    size = int(daemon.metric("kvd_pool_capacity_bytes")) // 128
    shape = {"layers": 1, "kv_heads": 1, "head_dim": 4096, "dtype": "uint8", "planes": 1}
    model = kvd.Model("crowd", block_tokens=size // 4096, **shape)
    page = kvd.shared_empty((1, model.block_tokens, 4096), dtype=torch.uint8)

    def chain(length):
        return [b"%d" % next(_numbers) for _ in range(length)]

    popular = [chain(16) for _ in range(8)]
    with kvd.connect(daemon.socket, timeout=60) as client:
        cache = client.attach(model, [page], layout="BND")
        for _ in range(24):
            for keys in [chain(15), *popular]:
                client.lookup(model, keys)
                cache.put(keys, [0] * len(keys)).result(60)
